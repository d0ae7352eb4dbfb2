"""Programs whose loss, or whose input, has lost its graph. `# cut` marks the line to name."""

import copy
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

X, Y = torch.randn(8, 4), torch.arange(8) % 3
CAUSES = {}


def cut_by(words, rule="loss-without-graph"):
    """The finding's message or advice holds these words."""

    def register(program):
        CAUSES[program] = rule, words
        return program

    return register


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@cut_by("detaches")
def detached_after_a_metric():
    model = mlp()
    scores = model(X)
    accuracy = (scores.argmax(1) == Y).float().mean().item()
    scores = scores.detach()  # cut
    loss = F.cross_entropy(scores, Y.long())
    loss.backward()
    return accuracy


@cut_by("detaches")
def data_in_a_chain_of_calls():
    model = mlp()
    loss = (
        model(X)
        .data.square()  # cut
        .mean()
    )  # fmt: skip
    loss.backward()


@cut_by("Python numbers")
def items_added_up():
    model, total = mlp(), 0
    for row in X:
        total += model(row).sum().item()  # cut
    torch.tensor(total / len(X)).backward()


@cut_by("torch.stack")
def list_made_a_tensor():
    model, losses = mlp(), []
    for row in X:
        losses.append(model(row).sum())
    torch.tensor(losses).mean().backward()  # cut


@cut_by("NumPy")
def criterion_through_numpy():
    class Dice(nn.Module):
        def forward(self, scores, labels):
            labels = labels.detach().numpy()
            scores = scores.softmax(1).detach().cpu().numpy()  # cut
            return torch.tensor(1 - numpy.mean(scores[:, 0] * labels))

    model, criterion = mlp(), Dice()
    criterion(model(X), Y).backward()


@cut_by("indices")
def indices_of_a_maximum():
    model = mlp()
    _, predicted = torch.max(model(X), 1)  # cut
    F.mse_loss(predicted.float(), Y.float()).backward()


@cut_by("indices")
def threshold_in_the_forward():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            if not self.training:
                return {"mask": x.argmax(1)}
            return {"shown": x.detach(), "mask": (x > 0).float()}  # cut

    model = Segmenter()
    outputs = model(X)
    F.mse_loss(outputs["mask"], X).backward()


@cut_by("disables gradients")
def prediction_under_no_grad_beside_a_target():
    online, slow = mlp(), mlp()
    with torch.no_grad():
        target = slow(X).max(1)[0]
    with torch.no_grad():  # cut
        value = online(X)
    (target - value[:, 0]).square().mean().backward()


@cut_by("disables gradients")
def method_with_a_decorator():
    class Agent:
        def __init__(self):
            self.policy, self.log_probs = mlp(), []

        @torch.no_grad()  # cut
        def act(self, state):
            choice = torch.distributions.Categorical(logits=self.policy(state))
            action = choice.sample()
            self.log_probs.append(choice.log_prob(action))
            return action.item()

        def learn(self):
            torch.stack([-log_prob for log_prob in self.log_probs]).sum().backward()

    agent = Agent()
    agent.act(X[0])
    agent.learn()


@cut_by("disables gradients")
def switch_with_the_wrong_phase():
    model, phase = mlp(), "training"
    with torch.set_grad_enabled(phase == "train"):  # cut
        loss = model(X).sum()
    loss.backward()


@cut_by("enable_grad")
def attack_inside_an_evaluation():
    def attack(model, x):
        x.requires_grad_()
        model(x).sum().backward()

    model = mlp()
    with torch.no_grad():  # cut
        attack(model, X.clone())


@cut_by("enable_grad")
def switch_left_off():
    def evaluate():
        torch.set_grad_enabled(False)  # cut

    model = mlp()
    with torch.enable_grad():
        evaluate()
        model(X).sum().backward()


@cut_by("frozen (`model")
def new_head_under_the_wrong_name():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.fc = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.fc(self.body(x))

    def freeze(module):
        for parameter in module.parameters():
            parameter.requires_grad = False  # cut

    model, other = Classifier(), mlp()
    freeze(model)
    other.requires_grad_(False)
    model.head = nn.Linear(4, 3)
    F.cross_entropy(model(X), Y).backward()


@cut_by("use_reentrant=False")
def checkpoint_behind_a_frozen_layer():
    embed, block = nn.Linear(4, 4).requires_grad_(False), mlp()
    options = {"use_reentrant": True} if hasattr(torch, "compile") else {}
    hidden = checkpoint(block, embed(X), **options)  # cut
    hidden.sum().backward()


@cut_by("create_graph=True")
def second_derivative():
    def slope(y, x):
        return torch.autograd.grad(y.sum(), x, retain_graph=True)[0]  # cut

    model, x = mlp(), X.clone().requires_grad_()
    first = slope(model(x), x)
    torch.autograd.grad(first.sum(), x)


@cut_by("rsample")
def sampled_action():
    actor = mlp()
    action = torch.distributions.Normal(actor(X), 1).sample()  # cut
    action.square().mean().backward()


@cut_by("detaches")
def attribute_of_another_method():
    class Translator:
        def __init__(self, options):
            self.maker, self.options = mlp(), options

        def forward(self):
            self.fake = self.maker(X)
            if self.options.preview:
                self.fake = self.fake.data
            if self.options.save_memory:
                self.fake = self.fake.detach()  # cut

        def backward(self):
            self.loss = self.fake.abs().mean()
            self.loss.backward()

    model = Translator(types.SimpleNamespace(preview=False, save_memory=True))
    model.forward()
    model.backward()


@cut_by("functional_call", "input-not-in-graph")
def trial_update_of_a_module():
    model, share = mlp(), torch.zeros(8, requires_grad=True)
    weighted = (share * F.cross_entropy(model(X), Y, reduction="none")).sum()
    slopes = torch.autograd.grad(weighted, list(model.parameters()), create_graph=True)
    for parameter, slope in zip(model.parameters(), slopes):
        parameter.data.sub_(0.1 * slope)  # cut
    torch.autograd.grad(model(X).sum(), share)


@cut_by("a copy", "input-not-in-graph")
def inner_loop_on_a_copy():
    model = mlp()
    learner = copy.deepcopy(model)  # cut
    torch.autograd.grad(learner(X).sum(), model.parameters())


@cut_by("`mixed`", "input-not-in-graph")
def penalty_on_a_detached_input():
    critic, mixed = mlp(), X.clone().requires_grad_()
    verdict = critic(mixed.detach())  # cut
    torch.autograd.grad(outputs=verdict.sum(), inputs=mixed)


@cut_by("before the forward", "input-not-in-graph")
def input_marked_after_the_forward():
    model, x = mlp(), X.clone()
    scores = model(x)
    x.requires_grad = True  # cut
    return x + torch.autograd.grad(scores.sum(), x)[0].sign()


@cut_by("with respect to the whole", "input-not-in-graph")
def column_passed_to_a_helper():
    def slope(y, x):
        return torch.autograd.grad(y.sum(), [x])

    model, points = mlp(), X.clone().requires_grad_()
    heat = model(points)
    slope(heat, points[:, 0])  # cut


@cut_by("`model.spare`", "input-not-in-graph")
def head_whose_result_is_dropped():
    model = nn.ModuleDict({"main": nn.Linear(4, 1), "spare": nn.Linear(4, 1)})
    main = model["main"](X)
    model["spare"](X)  # cut
    torch.autograd.grad(main.sum(), list(model.parameters()))


@cut_by("Python numbers")
def criterion_made_on_the_spot():
    class Margin(nn.L1Loss):
        def forward(self, scores):
            return torch.tensor(float(super().forward(scores, 0 * X[:, :3])))  # cut

    def loss_of(scores):
        criterion = Margin()
        return criterion(scores)

    model = mlp()
    loss_of(model(X)).backward()


@cut_by("skip the backward")
def zero_for_a_batch_without_targets():
    def box_loss(boxes, is_object):
        if not is_object.any():
            return torch.tensor(0.0)  # cut
        return (boxes[is_object] - torch.zeros(3)).abs().mean()

    model = mlp()
    loss = 2 * box_loss(model(X), Y > 5)
    loss.backward()


@cut_by("frozen (`judge`")
def judge_left_frozen_by_the_last_iteration():
    maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
    judge_optimizer = torch.optim.SGD(judge.parameters(), lr=0.1)
    for _ in range(2):
        judge(maker(X).detach()).mean().backward()
        judge_optimizer.step()
        judge.requires_grad_(False)  # cut


@cut_by("Python numbers")
def numbers_kept_in_a_buffer():
    class Learner:
        def __init__(self):
            self.actor, self.critic, self.steps = mlp(), mlp(), []
            self.optimizer = torch.optim.SGD(self.actor.parameters(), lr=0.1)

        def learn(self):
            states, scores = zip(*self.steps)
            weights = self.critic(torch.stack(states))[:, 0].detach()
            (weights * torch.tensor(scores)).mean().backward()
            self.optimizer.step()

    learner = Learner()
    for state in X:
        learner.steps.append((state, learner.actor(state).sum().item()))  # cut
    learner.learn()


@cut_by("disables gradients")
def copy_as_a_target_network():
    online = mlp()
    slow, optimizer = copy.deepcopy(online), torch.optim.SGD(online.parameters(), lr=0.1)
    y = slow(X).detach()
    with torch.no_grad():  # cut
        q = online(X)
    F.mse_loss(y, q).backward()
    optimizer.step()


@cut_by("nn.Parameter")
def image_that_needs_no_gradient():
    features, image = mlp().requires_grad_(False), X.clone()
    optimizer = torch.optim.SGD([image], lr=0.1)  # cut
    features(image).sum().backward()
    optimizer.step()


@cut_by("create_graph=True")
def helper_that_is_given_its_own_result():
    def slope(y, x):
        return torch.autograd.grad(y.sum(), x)[0]  # cut

    model, x = mlp(), X.clone().requires_grad_()
    heat = model(x)
    slope(slope(heat, x), x)


@cut_by("`inputs[1]`", "input-not-in-graph")
def attribution_to_token_ids():
    def forward(x, ids):
        ids = ids.long()  # cut
        return x.sum() + table(ids).sum()

    table, inputs = nn.Embedding(3, 2), (X.clone().requires_grad_(), Y.float().requires_grad_())
    torch.autograd.grad(forward(*inputs), inputs)


@cut_by("is frozen")
def frozen_by_a_trainer_that_is_no_module():
    class Solver:
        def __init__(self):
            self.model = mlp()
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad = name.startswith("head.")  # cut

    solver = Solver()
    solver.model(X).sum().backward()


@cut_by("this line makes it", "input-not-in-graph")
def gradient_of_a_clone():
    model = mlp()
    loss, weights = model(X).sum(), list(model.parameters())
    torch.autograd.grad(loss, weights[0].clone())  # cut


@cut_by("enable_grad")
def switch_left_off_beside_a_detached_target():
    def evaluate():
        torch.set_grad_enabled(False)  # cut

    model, other = mlp(), mlp()
    with torch.enable_grad():
        evaluate()
        y = other(X).max(1)[0].detach()
        F.smooth_l1_loss(model(X)[:, 0], y).backward()


@cut_by("Python numbers")
def log_probability_beside_a_sampled_reward():
    policy = mlp()
    distribution = torch.distributions.Categorical(logits=policy(X[0]))
    action = distribution.sample()
    score = distribution.log_prob(action).item()  # cut
    (action.float() * score).backward()
