"""Writes and saves that autograd refuses: the exception stays torch's, and the finding explains it."""

import contextlib
import gc

import pytest
import torch
from loops import rules
from support import line_of
from torch import nn

from gradsafe_plugins import Checker


def update_without_no_grad():
    weight = torch.ones(2, requires_grad=True)  # origin
    weight.square().sum().backward()
    weight -= 0.1 * weight.grad  # refused


def row_of_a_leaf():
    table = torch.ones(2, 2, requires_grad=True)  # origin
    table[0][1] = 0  # refused


def second_leaf_of_a_line():
    scale = torch.ones(2, requires_grad=True)
    x = torch.ones(2, requires_grad=True)  # origin
    return scale * x.relu_()  # refused


def parameter_of_a_module():
    class Clamping(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1))  # origin

        def forward(self, x):
            return x * self.scale.clamp_(min=0)  # refused

    Clamping()(torch.ones(1))


def part_that_is_passed_on():
    def halve(part):
        part *= 0.5  # refused

    first, _ = nn.Linear(2, 4)(torch.ones(2)).split(2)  # origin
    if first is None:
        first = torch.ones(2)
    halve(first)


def sibling_used_after_a_write():
    whole = nn.Linear(2, 4)(torch.ones(2))
    first, _ = whole.chunk(2)  # origin
    whole += 1
    return first.exp()  # refused


def view_made_without_grad():
    whole = nn.Linear(2, 4)(torch.ones(2))
    with torch.no_grad():
        half = whole[:2]  # origin
    half += whole.sum()  # refused


def relu_after_a_hooked_layer():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    model[0].register_full_backward_hook(lambda *_: None)  # origin
    model(torch.ones(2))  # refused


def output_of_a_function():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))

    turned = Reverse.apply(nn.Linear(2, 2)(torch.ones(2)))  # origin
    turned.relu_()  # refused


def embedding_that_a_hook_makes_a_leaf():
    embed = nn.Embedding(2, 2).requires_grad_(False)
    embed.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    tokens = embed(torch.arange(2))  # origin
    tokens[0] = 0  # refused


def inference_tensor_written():
    with torch.inference_mode():
        total = torch.zeros(2)  # origin
    total += 1  # refused


def cache_filled_by_validation():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = None

        def fill(self):
            self.table = torch.arange(2.0)  # origin

        def forward(self, x):
            return x * self.table  # refused

    model = Cached()
    with torch.inference_mode():
        model.fill()
    model(torch.ones(2, requires_grad=True))


WORDS = {
    update_without_no_grad: "`weight` is a leaf",
    row_of_a_leaf: "`table` is a leaf",
    second_leaf_of_a_line: "`x` is a leaf",
    parameter_of_a_module: "`self.scale` is a leaf",
    part_that_is_passed_on: "`part` is one of several views",
    sibling_used_after_a_write: "its memory has been written since",
    view_made_without_grad: "`half` is a view that was made with gradients disabled",
    relu_after_a_hooked_layer: "such a hook on `model.0`",
    output_of_a_function: "`autograd.Function` returned",
    embedding_that_a_hook_makes_a_leaf: "`embed` calls `requires_grad_`, which makes a frozen module's output a leaf",
    inference_tensor_written: "`total` is a tensor that was made under `torch.inference_mode()`",
    cache_filled_by_validation: "must save `self.table`",
}


@pytest.mark.parametrize("program", WORDS)
def test_the_line_the_tensor_and_its_origin_are_named(program):
    with pytest.raises(RuntimeError) as stock:
        program()
    stock_text = str(stock.value)
    del stock  # its traceback holds that run's modules, which the finding would name too
    gc.collect()
    with pytest.raises(RuntimeError) as error, Checker() as checker:
        program()
    assert (type(error.value), str(error.value)) == (RuntimeError, stock_text)
    (finding,) = checker.report.findings
    rule = "inference-tensor-saved" if program is cache_filled_by_validation else "inplace-refused"
    assert (finding.rule, finding.severity, finding.outcome) == (rule, "error", "stopped")
    assert WORDS[program] in finding.message
    assert (finding.culprit.line, finding.origin.line) == (line_of(program, "# refused"), line_of(program, "# origin"))
    assert checker.report.blind_spots == []


@pytest.mark.parametrize("program", [update_without_no_grad, cache_filled_by_validation])
def test_a_refusal_that_is_caught_is_no_finding(program):
    with Checker() as outer, contextlib.suppress(RuntimeError), Checker():
        program()
    assert rules(outer.report) == []


def test_another_error_while_handling_one_is_no_finding():
    with pytest.raises(KeyError), Checker() as checker:
        try:
            row_of_a_leaf()
        except RuntimeError:
            {}["fallback"]
    assert rules(checker.report) == []


def test_a_refusal_that_is_raised_again_under_another_name():
    with pytest.raises(ValueError, match="batch 3"), Checker() as checker:
        try:
            row_of_a_leaf()
        except RuntimeError as error:
            raise ValueError("batch 3") from error
    assert [finding.culprit.line for finding in checker.report.findings] == [line_of(row_of_a_leaf, "# refused")]


def test_code_without_source_still_gets_its_line():
    framework = {"torch": torch, "__name__": "accelerate.generated"}
    with Checker():  # a framework's generated code has the same file name, and must not decide for the user's
        exec("torch.ones(1, requires_grad=True).exp().backward()", framework)
    with pytest.raises(RuntimeError), Checker() as checker:
        exec("x = torch.ones(1, requires_grad=True)\nx += 1", {"torch": torch})
    (finding,) = checker.report.findings
    assert (finding.culprit.file, finding.culprit.line, finding.origin) == ("<string>", 2, None)


def test_it_can_be_ignored():
    with pytest.raises(RuntimeError), Checker(ignore="inplace-refused") as checker:
        row_of_a_leaf()
    assert rules(checker.report) == []


def test_another_tensor_does_not_stand_in_for_a_target_without_a_name():
    with pytest.raises(RuntimeError), Checker() as checker:
        layers, mask = [nn.Linear(2, 2)], torch.ones(2, 2, requires_grad=True)
        layers[0].weight *= mask
    (finding,) = checker.report.findings
    assert "because the tensor is a leaf" in finding.message and finding.origin is None


def test_a_global_does_not_stand_in_for_a_local_that_cannot_be_read(tmp_path):
    scope = {"scale": nn.Parameter(torch.ones(2))}
    source = "def rescale(weight, scale):\n config = locals()\n weight *= scale\n"
    path = tmp_path / "rescaling.py"
    path.write_text(source)
    exec(compile(source, str(path), "exec"), scope)
    with pytest.raises(RuntimeError), Checker() as checker:
        scope["rescale"](nn.Parameter(torch.ones(2)), 0.5)
    (finding,) = checker.report.findings
    assert "`scale`" not in finding.message
