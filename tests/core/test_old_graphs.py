"""A second backward through a freed graph: which iteration freed it, at which line, and what carried it."""

import collections
import inspect
import types

import pytest
import torch
from loops import Gan, checked, identical, mlp, reentrant, rules
from support import line_of
from torch import nn

from gradsafe_plugins import GradSafeError


def stopped(program, *args, **settings):
    with pytest.raises(GradSafeError, match="backward through the graph a second time") as error:
        checked(program, *args, **settings)
    (finding,) = error.value.report.findings
    assert (finding.outcome, finding.stock_pytorch) == ("stopped", "raises")
    return finding


def notes(finding):
    return [(entry.kind, entry.site.line, entry.note) for entry in finding.corrected if entry.note]


def fit(model, device, iterations=3, accumulation=1):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
    for batch in range(1, iterations + 1):
        output = model(torch.randn(2, 4, device=device))  # forward
        output.square().mean().backward()  # backward
        if batch % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()


class Remembering(nn.Module):
    def __init__(self, first_kept=0):
        super().__init__()
        self.layer, self.memory, self.calls, self.first_kept = nn.Linear(4, 4), {"state": 0}, 0, first_kept

    def forward(self, x):
        state = torch.tanh(self.layer(x) + self.memory["state"])  # makes the state
        self.memory["state"] = state if self.calls >= self.first_kept else state.detach()
        self.calls += 1
        return 2 * state


class Caching(nn.Module):
    def __init__(self, first_kept=0):
        super().__init__()
        self.weight, self.table, self.calls, self.first_kept = nn.Parameter(torch.randn(4)), None, 0, first_kept

    def forward(self, x):
        if self.calls <= self.first_kept:
            self.table = self.weight.exp()  # makes the table
        self.calls += 1
        return x * self.table


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_state_deep_in_a_model_is_named_with_its_line(accumulation, device):
    finding = stopped(fit, nn.Sequential(nn.Sequential(nn.Sequential(Remembering()))), device, 3, accumulation)
    assert finding.rule == "stale-graph"
    assert "`model[0][0][0].memory['state']` carried it" in finding.message
    assert [victim.line for victim in finding.victims] == [line_of(Remembering, "# makes the state")]
    assert finding.culprit.line == line_of(fit, "# backward")
    ((kind, line, note),) = notes(finding)
    assert (kind, line) == ("forward", line_of(fit, "# forward")) and "detached" in note
    assert [entry.note for entry in finding.corrected if entry.kind == "forward"] == ["", note]


def test_a_value_that_is_computed_once_is_not_told_to_detach(device):
    finding = stopped(fit, Caching(), device)
    assert finding.rule == "stale-graph"
    assert "`model.table` carried it" in finding.message
    assert [victim.line for victim in finding.victims] == [line_of(Caching, "# makes the table")]
    assert "compute it again in each iteration" in finding.advice and "detach" not in finding.advice


def test_a_variable_that_has_been_assigned_again_is_still_named(device):
    def run():
        cell = nn.RNNCell(4, 4).to(device)
        optimizer, hidden = torch.optim.SGD(cell.parameters(), lr=0.1), None
        for _ in range(2):
            hidden = cell(torch.randn(2, 4, device=device), hidden)
            loss = hidden.square().mean()
            loss.backward()
            optimizer.step()

    assert stopped(run).message.endswith("; `hidden` carried it into this iteration")


State = collections.namedtuple("State", "hidden")


@pytest.mark.parametrize(
    ("wrap", "unwrap", "name"),
    [
        (State, lambda past: past.hidden, "past.hidden"),
        (lambda keys: collections.deque([keys]), lambda past: past[0], "past[0]"),
        (
            lambda keys: types.SimpleNamespace(layers=[types.SimpleNamespace(keys=keys)]),
            lambda past: past.layers[0].keys,
            "past.layers[0].keys",
        ),
    ],
)
def test_a_state_inside_a_container_is_named(wrap, unwrap, name):
    def run():
        layer, past = nn.Linear(4, 4), wrap(torch.zeros(4))
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(2):
            past = wrap((layer(torch.randn(4)) + unwrap(past)).tanh())
            unwrap(past).sum().backward()
            optimizer.step()

    assert f"; `{name}` carried it" in stopped(run).message


def test_both_holders_are_named_where_either_may_be_the_carrier():
    def run():
        cell, hidden = nn.RNNCell(4, 4), None
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for _ in range(2):
            cell.logged = hidden = cell(torch.randn(2, 4), hidden)
            hidden.sum().backward()
            optimizer.step()

    assert "; `cell.logged` or `hidden` carried it" in stopped(run).message


def test_a_state_in_a_module_that_a_plain_list_holds():
    class Hiding(nn.Linear):
        def forward(self, x):
            return self.parts[0](super().forward(x))

    model = Hiding(4, 4)
    model.parts = [Remembering()]
    assert "`model.parts[0].memory['state']` carried it" in stopped(fit, model, "cpu").message


@pytest.mark.parametrize("always_on", [True, False])
def test_after_the_window_the_rule_and_a_cache_are_still_named(always_on, device):
    finding = stopped(fit, Caching(first_kept=8), device, 12, check_iters=2, always_on=always_on)
    assert (finding.rule, finding.victims, finding.iteration) == ("stale-graph", [], 9)
    assert "`model.table` carried it" in finding.message


def two_heads(device, first_faulty=0):
    trunk, heads = mlp(4, 4, 4).to(device), [nn.Linear(4, 1).to(device) for _ in range(2)]
    optimizer = torch.optim.SGD(nn.ModuleList([trunk, *heads]).parameters(), lr=0.1)
    for iteration in range(12):
        optimizer.zero_grad()
        shared = trunk(torch.randn(2, 4, device=device))  # shared
        heads[0](shared).sum().backward(retain_graph=iteration < first_faulty)  # frees
        heads[1](shared).sum().backward()  # needs
        optimizer.step()


def test_two_losses_are_told_to_add_up(device):
    finding = stopped(two_heads, device)
    assert finding.rule == "graph-freed"
    lines = finding.victims[0].line, finding.culprit.line, finding.backward.line
    assert lines == tuple(line_of(two_heads, marker) for marker in ("# shared", "# frees", "# needs"))
    assert "`backward()` once" in finding.advice and "retain_graph" not in finding.advice
    assert [entry.site.line for entry in finding.corrected if entry.kind == "backward"] == [lines[2]]


def test_after_the_window_the_freeing_call_is_still_named(device):
    finding = stopped(two_heads, device, 8, check_iters=2)
    assert (finding.rule, finding.culprit.line) == ("graph-freed", line_of(two_heads, "# frees"))


def test_losses_in_a_loop_over_one_line_are_of_one_iteration(device):
    def run():
        trunk = mlp(4, 4, 2).to(device)
        optimizer = torch.optim.SGD(trunk.parameters(), lr=0.1)
        shared = trunk(torch.randn(2, 4, device=device))
        for task in range(2):
            shared[:, task].square().sum().backward()
        optimizer.step()

    assert stopped(run).rule == "graph-freed"


def test_a_fake_that_is_not_detached_for_the_critic(device):
    def run(gan):
        fake = gan.generator(torch.randn(8, 3, device=device))
        gan.critic(fake).mean().backward()  # frees
        gan.d_opt.step()
        gan.critic(fake).mean().backward()

    finding = stopped(run, Gan(device=device))
    assert (finding.rule, finding.culprit.line) == ("graph-freed", line_of(run, "# frees"))
    assert "`.detach()`" in finding.advice and "once" not in finding.advice and "retain_graph" not in finding.advice


def test_a_gradient_penalty_is_told_to_create_its_graph(device):
    def run():
        x = torch.randn(2, 4, device=device, requires_grad=True)
        score = mlp(4, 4, 1).to(device)(x).sum()
        (slope,) = torch.autograd.grad(score, x)  # frees
        (score + slope.norm()).backward()

    assert notes(stopped(run)) == [("backward", line_of(run, "# frees"), "create_graph=True")]


def test_a_tensor_that_checkpoints_share_through_a_closure(device):
    def run():
        prefix = torch.randn(4, device=device, requires_grad=True).exp()  # shared
        h = torch.randn(2, 4, device=device, requires_grad=True)
        for _ in range(2):
            h = reentrant(lambda h: (h * prefix).tanh(), h)
        h.sum().backward()

    finding = stopped(run)
    assert (finding.rule, [victim.line for victim in finding.victims]) == ("graph-freed", [line_of(run, "# shared")])
    assert "use_reentrant=False" in finding.advice


def test_an_old_graph_inside_a_checkpoint_is_stale(device):
    class Checkpointed(Caching):
        def forward(self, x):
            self.table = self.weight.exp() if self.table is None else self.table
            return reentrant(lambda x: x * self.table, x.requires_grad_())

    finding = stopped(fit, Checkpointed(), device)
    assert finding.rule == "stale-graph" and "`model.table`" in finding.message


def test_looking_at_variables_changes_no_view(device):
    """A view of a stepped weight gets its node when it is first used, and the order of nodes decides the rounding."""

    def run():
        torch.manual_seed(0)
        model = nn.Linear(16, 16).to(device)
        optimizer, model.tied = torch.optim.SGD(model.parameters(), lr=0.1), model.weight.t()
        for _ in range(4):
            h = model(model(torch.randn(8, 16).to(device)).tanh())
            model((h @ model.tied).tanh()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


@pytest.mark.parametrize("order", ["critic step generator", "generator step critic"])
def test_the_detach_goes_into_the_critics_loss_whichever_comes_first(order):
    def run(gan):
        fake = gan.generator(torch.randn(8, 3))
        gan.critic(fake).mean().backward()  # first
        (gan.d_opt if order.startswith("critic") else gan.g_opt).step()
        gan.critic(fake).mean().backward()  # later

    critics = line_of(run, "# first" if order.startswith("critic") else "# later")
    assert notes(stopped(run, Gan())) == [("backward", critics, "with the shared tensor detached")]


def test_an_actors_loss_is_not_added_to_the_critics():
    def run(gan):
        advantage = 1 - gan.critic(torch.randn(8, 4))
        (gan.generator(torch.randn(8, 3)) * advantage).mean().backward()  # actor
        advantage.square().mean().backward()

    assert notes(stopped(run, Gan())) == [("backward", line_of(run, "# actor"), "with the shared tensor detached")]


def test_opposed_losses_on_one_score_get_no_sum_as_their_order():
    def run(gan):
        score = gan.critic(gan.generator(torch.randn(8, 3)))
        score.mean().backward()
        (-score.mean()).backward()

    finding = stopped(run, Gan())
    assert finding.corrected == [] and "once for each loss" in finding.advice


def test_an_attacks_backward_is_not_added_to_the_loss():
    def run():
        model, x = mlp(4, 4, 1), torch.randn(8, 4, requires_grad=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        clean = model(x).square().mean()
        clean.backward()
        optimizer.zero_grad()
        (clean + model((x + x.grad.sign()).detach()).mean()).backward()

    finding = stopped(run)
    assert finding.corrected == [] and "autograd.grad(loss, x" in finding.advice


def test_a_critic_that_is_updated_by_hand_is_offered_a_detach():
    def run():
        generator, critic = mlp(4, 4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(generator.parameters(), lr=0.1)
        fake = generator(torch.randn(8, 4))
        critic(fake).mean().backward()
        critic.weight.data -= 0.1 * critic.weight.grad
        optimizer.zero_grad()
        (-critic(fake)).mean().backward()

    assert "update by hand, compute its loss from a `.detach()`" in stopped(run).advice


def test_a_gradient_that_is_taken_after_the_backward_moves_before_it():
    def run():
        x = torch.ones(2, requires_grad=True)
        y = x.exp()
        y.sum().backward()  # frees
        torch.autograd.grad(y[0], x)  # looks

    backwards = [entry.site.line for entry in stopped(run).corrected if entry.kind == "backward"]
    assert backwards == [line_of(run, "# looks"), line_of(run, "# frees")]


def test_a_prompt_under_accumulation_is_stale_and_a_list_is_named_whole():
    def run():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        prompts = [mlp(4, 4, 4)(torch.randn(4)) for _ in range(2)]
        for _ in range(2):
            model(sum(prompts)).backward()
        optimizer.step()

    finding = stopped(run)
    assert finding.rule == "stale-graph" and "; `prompts` carried it" in finding.message


def test_looking_at_variables_looks_no_parameter_up():
    """Under ZeRO-3 that would gather it, and upset the order in which the engine prefetches."""

    class Counting(collections.OrderedDict):
        lookups = 0

        def __getitem__(self, name):
            self.lookups += 1
            return super().__getitem__(name)

    def run():
        model = nn.Linear(4, 4)
        model._parameters = Counting(model._parameters)
        fit(model, "cpu")
        return model._parameters.lookups

    assert checked(run)[0] == run() > 0


def test_looking_at_variables_leaves_a_kept_locals_alone():
    def by_locals(device="cpu"):
        config = locals()
        fit(nn.Linear(4, 4), device)
        return config

    def by_vars(device="cpu"):
        config = vars()
        fit(nn.Linear(4, 4), device)
        return config

    def by_inspect(device="cpu"):
        config = inspect.getargvalues(inspect.currentframe()).locals
        fit(nn.Linear(4, 4), device)
        return list(config)

    assert checked(by_locals)[0] == checked(by_vars)[0] == {"device": "cpu"}
    assert checked(by_inspect)[0] == by_inspect()


def test_a_function_that_only_formats_its_locals_is_still_looked_at():
    def run():
        outer, device = Caching(), "cpu"
        fit(outer, "{device}".format(**locals()))
        return "%(device)s" % locals()  # noqa: UP031

    assert "`outer.table` carried it" in stopped(run).message


def test_a_bystander_is_not_named_for_a_carrier_that_cannot_be_read():
    def train(plots):
        config = locals()
        cell, hidden = nn.GRUCell(4, 4), None
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for _ in range(3):
            hidden = plots.last = cell(torch.randn(8, 4), hidden)
            hidden.sum().backward()
            optimizer.step()
        return config

    def run():
        plots = types.SimpleNamespace()
        train(plots)

    message = stopped(run).message
    assert "`hidden`" in message or "plots.last" not in message


def test_looking_at_variables_asks_no_class_or_key():
    calls = []

    class Counting(type):
        __hash__ = type.__hash__

        def __eq__(cls, other):
            calls.append("==")

        def __getattr__(cls, name):
            calls.append(name)
            raise AttributeError(name)

    class Key(str):
        def __repr__(self):
            calls.append("repr")
            return "key"

    def run():
        model, pair = nn.Linear(4, 4), Counting("Pair", (tuple,), {})()
        model.extras = [pair, {Key("a"): pair}]
        model.weight.register_hook(lambda gradient: gradient if pair == () else None)
        fit(model, "cpu")

    checked(run)
    assert calls == []


def test_a_long_key_is_cut_short_in_a_carriers_name():
    class Prompted(Caching):
        def forward(self, x):
            self.table = self.table or {"word " * 1000: self.weight.exp()}
            return x * self.table["word " * 1000]

    finding = stopped(fit, Prompted(), "cpu")
    assert f"`model.table['{'word ' * 12}...']` carried it" in finding.message


def test_a_function_that_calls_vars_on_an_object_is_still_looked_at():
    def run():
        outer = Caching()
        fit(outer, vars(types.SimpleNamespace(device="cpu"))["device"])

    assert "`outer.table` carried it" in stopped(run).message
