"""The notes on parameters that are left out of training, and the correct programs that resemble them."""

import collections
import copy
import gc
import logging
import weakref

import pytest
import torch
from loops import checked, identical, mlp, reentrant, rules
from support import TORCH, line_of, needs_script
from torch import nn

from gradsafe_plugins import Checker
from gradsafe_plugins._torch.tensors import storage_of


class Model(nn.Module):
    def __init__(self, body=lambda self, x: self.head(self.trunk(x))):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.trunk, self.head = body, mlp(4, 4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.body(self, x)


def fit(model, parameters=None, then=lambda model, optimizer, iteration: None, iterations=6, device="cpu", **options):
    model.to(device)
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1, **options)  # made
    for iteration in range(iterations):
        model.zero_grad()
        model(torch.randn(8, 4).to(device)).square().mean().backward()
        optimizer.step()
        then(model, optimizer, iteration)
    return list(model.parameters())


def only_the_trunk(then=lambda *_: None, **options):
    model = Model()
    return fit(model, list(model.to(options.get("device", "cpu")).trunk.parameters()), then, **options)


def test_a_head_in_no_optimizer_is_a_note_even_under_strict(device, caplog):
    with caplog.at_level(logging.INFO):
        got, report = checked(lambda: only_the_trunk(device=device), strict=True, check_iters=4)
    assert identical(got, only_the_trunk(device=device))
    (finding,) = report.findings
    assert (finding.rule, finding.severity, finding.outcome) == ("parameter-not-optimized", "note", "flagged")
    assert finding.message.startswith("`model.head` (2 parameters) gets gradient")
    assert finding.culprit.line == line_of(fit, "# made")
    assert "is in no optimizer so far" in caplog.text and "; 1 note" in caplog.text


def test_a_layer_that_is_made_after_the_optimizer():
    def replace(model, optimizer, iteration):
        if iteration == 0:
            model.trunk[2] = nn.Linear(4, 4)  # replaced

    (finding,) = checked(lambda: fit(Model(), then=replace, iterations=20))[1].findings
    assert finding.message.startswith("`model.trunk.2` (2 parameters)") and "made after optimizer" in finding.message
    assert finding.origin.line == line_of(replace, "# replaced")


def test_layers_in_a_plain_list_are_one_group():
    def run():
        model = Model(lambda self, x: self.head(self.blocks[1](self.blocks[0](x))))
        del model.trunk
        model.blocks = [mlp(4, 4, 4), nn.Linear(4, 4)]
        fit(model)

    (finding,) = checked(run)[1].findings
    assert finding.message.startswith("`model.blocks` (6 parameters)") and "plain list" in finding.message


def by_hand(model, optimizer, iteration):
    with torch.no_grad():
        for parameter in model.head.parameters():
            parameter -= 0.1 * parameter.grad


def through_data(model, optimizer, iteration):
    for parameter in model.head.parameters():
        parameter.data.sub_(0.1 * parameter.grad)


def through_numpy_late(model, optimizer, iteration):
    through_numpy_late.kept = model  # values are compared at exit, if they are still there
    for parameter in model.head.parameters() if iteration == 8 else ():
        parameter.detach().numpy()[:] += 1


def added_late(model, optimizer, iteration):
    if iteration == 8:
        optimizer.add_param_group({"params": model.head.parameters()})


def frozen_late(model, optimizer, iteration):
    model.head.requires_grad_(iteration < 8)


def in_eval_mode(model, optimizer, iteration):
    model.head.eval()


@pytest.mark.parametrize("always_on", [True, False])
@pytest.mark.parametrize("then", [by_hand, through_data, through_numpy_late, added_late, frozen_late, in_eval_mode])
def test_a_head_that_is_trained_otherwise_or_meant_to_stay(then, always_on):
    assert rules(checked(lambda: only_the_trunk(then, iterations=10), check_iters=4, always_on=always_on)[1]) == []


def test_loss_networks_inside_and_outside_the_model():
    def run():
        judge = nn.Linear(1, 1)
        model = Model(lambda self, x: judge(self.perceptual(self.head(self.trunk(x)))))
        trained, model.perceptual = list(model.parameters()), mlp(1, 2, 1)
        fit(model, trained)

    assert rules(checked(run)[1]) == []


def test_a_part_that_an_earlier_optimizer_trained():
    def run():
        fit(model := Model())
        fit(model, list(model.head.parameters()), iterations=20)

    assert rules(checked(run)[1]) == []


def detached(self, x):
    features = self.trunk(x)
    logging.debug("%s", features.detach())
    scaled = 2 * features
    return self.head(scaled.detach())  # at


def rewrapped(self, x):
    return self.head(torch.tensor(self.trunk(x).tolist()).to(x.device))  # at


def overwritten(self, x):
    features = self.trunk(x)  # at
    features = x.tanh()
    return self.head(features.detach())


def checkpointed(self, x):
    return self.head(reentrant(lambda x: self.trunk(x), x))  # at


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (detached, "cuts the graph"),
        (rewrapped, "cuts the graph"),
        (overwritten, "not reach"),
        (checkpointed, "reentrant"),
    ],
)
def test_a_trunk_without_gradient_is_one_note_with_its_cause(body, cause, device):
    got, report = checked(lambda: fit(Model(body), device=device), strict=True)
    assert identical(got, fit(Model(body), device=device))
    (finding,) = report.findings
    assert (finding.rule, finding.severity) == ("parameter-without-gradient", "note")
    assert finding.message.startswith("`model.trunk` (4 parameters)") and cause in finding.message
    assert [frame.line for frame in finding.culprit.stack if frame.file == __file__][-1] == line_of(body, "# at")


def test_a_weight_that_is_read_as_a_number():
    class Mixing(Model):
        def __init__(self):
            super().__init__()
            self.gain, self.spare = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

        def forward(self, x):
            gain = self.gain.item()  # at
            return self.head(self.trunk(x)) * gain if x is not None else self.spare

    (finding,) = checked(lambda: fit(Mixing()))[1].findings
    assert finding.message.startswith("`model.gain` (1 parameter)")
    assert finding.culprit.line == line_of(Mixing, "# at")


@pytest.mark.parametrize("options", [{}, {"fused": True}] if TORCH >= (2, 4) else [{}])
def test_a_trunk_that_joins_after_the_window(options):
    def join(model, optimizer, iteration):
        if iteration == 8:
            model.body = Model().body

    assert rules(checked(lambda: fit(Model(detached), then=join, iterations=10, **options), check_iters=4)[1]) == []


def test_parts_that_never_run_or_run_without_grad_or_follow_another():
    def follow(model, optimizer, iteration):
        for parameter in model.trunk.parameters():
            parameter.data.mul_(0.99)

    without_grad = torch.no_grad()(lambda self, x: self.trunk(x))
    assert rules(checked(lambda: fit(Model(lambda self, x: self.head(x))))[1]) == []
    assert rules(checked(lambda: fit(Model(lambda self, x: self.head(without_grad(self, x)))))[1]) == []
    assert rules(checked(lambda: fit(Model(detached), then=follow))[1]) == []


@needs_script
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_modules_are_named_too():
    def run():
        model = Model()
        trained, model.head = list(model.trunk.parameters()), torch.jit.script(model.head)
        fit(model, trained)

    (finding,) = checked(run)[1].findings
    assert finding.message.startswith("`model.head` (2 parameters)")


def test_a_suspect_is_not_kept_alive():
    with Checker() as checker:
        references = [weakref.ref(parameter) for parameter in (*only_the_trunk(), *fit(Model(detached)))]
        gc.collect()
        assert [reference() for reference in references] == [None] * 12
    assert sorted(rules(checker.report)) == ["parameter-not-optimized", "parameter-without-gradient"]


def test_a_layer_that_is_unfrozen_long_after_the_window():
    def run():
        model = Model()
        model.trunk.requires_grad_(False)
        fit(
            model,
            list(model.head.parameters()),
            lambda model, _, iteration: model.requires_grad_() if iteration == 40 else None,
            72,
        )

    (finding,) = checked(run)[1].findings
    assert finding.message.startswith("`model.trunk` (4 parameters) gets gradient") and finding.iteration > 40


def test_parameters_in_a_plain_list_and_a_checkpoint_loaded_at_the_end():
    model = Model(lambda self, x: self.head(self.trunk(x @ self.mixers[0] @ self.mixers[1])))
    model.mixers = [nn.Parameter(torch.eye(4)) for _ in range(2)]
    with Checker() as checker:
        fit(model)
        with torch.no_grad():
            model.mixers[0].copy_(torch.eye(4))
    (finding,) = checker.report.findings
    assert finding.message.startswith("`model.mixers` (2 parameters)") and "plain list" in finding.message


def test_a_network_that_is_replaced_now_and_then():
    def renew(model, optimizer, iteration):
        if iteration == 5:
            model.head = nn.Linear(4, 1)

    assert rules(checked(lambda: only_the_trunk(renew, iterations=8))[1]) == []


def test_a_metric_is_not_blamed_for_a_forgotten_loss():
    def forgetful(self, x):
        extra = self.trunk(x)  # at
        accuracy = extra.argmax(1).float().mean()
        extra_loss = extra.square().mean()
        logging.debug("%s", extra_loss)
        return self.head(x) + 0 * accuracy

    (finding,) = checked(lambda: fit(Model(forgetful)))[1].findings
    assert "does not reach the loss" in finding.message and finding.culprit.line == line_of(forgetful, "# at")


def test_layers_in_an_ordered_dict():
    model = Model(lambda self, x: self.head(self.trunk(self.extra["first"](x))))
    model.extra = collections.OrderedDict(first=nn.Linear(4, 4))
    (finding,) = checked(fit, model)[1].findings
    assert finding.message.startswith("`model.extra` (2 parameters)") and "plain OrderedDict" in finding.message


def test_a_clone_whose_gradient_goes_to_the_meta_model():
    def run():
        model = Model()
        meta = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            clone = copy.deepcopy(model)
            for parameter, cloned in zip(model.parameters(), fit(clone, list(clone.head.parameters()))):
                parameter.grad = cloned.grad.clone()
            meta.step()

    assert rules(checked(run)[1]) == []


def test_a_part_that_had_gradient_under_an_earlier_optimizer():
    def run():
        fit(model := Model())
        model.body = detached
        fit(model)

    assert rules(checked(run)[1]) == []


@pytest.mark.parametrize(("name", "expected"), [("tgt_net", []), ("second", ["parameter-without-gradient"])])
def test_a_detached_target_network_is_known_by_its_name(name, expected):
    model = Model(lambda self, x: self.head(self.trunk(x) - getattr(self, name)(x).detach()))
    setattr(model, name, mlp(4, 4, 4))
    assert rules(checked(fit, model)[1]) == expected


def test_a_logged_loss_is_not_taken_for_a_cut():
    def logged(self, x):
        extra = self.trunk(x).sum()  # at
        self.total = extra.item()
        return self.head(x)

    (finding,) = checked(lambda: fit(Model(logged)))[1].findings
    assert "does not reach the loss" in finding.message and finding.culprit.line == line_of(logged, "# at")


@pytest.mark.parametrize("elements", [0, 1])
def test_a_suspect_whose_memory_was_given_back_is_not_read(elements):
    model = Model()
    with Checker() as checker:
        fit(model, list(model.trunk.parameters()))
        storage_of(model.head.weight).resize_(elements)
    (finding,) = checker.report.findings
    assert finding.message.startswith("`model.head` (1 parameter)")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("body", [detached, checkpointed])
def test_a_modules_own_way_to_list_its_parameters_is_not_called(body):
    class Listing(nn.Linear):
        def named_parameters(self):
            return [("weight", self.weight), ("bias", self.bias)]

    def run():
        model = Model(body)
        model.trunk = Listing(4, 4)
        return fit(model)

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == ["parameter-without-gradient"]
