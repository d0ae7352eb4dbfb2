"""Random programs of views, aliases, writes, backwards and steps, against an oracle that copies what it saves.

The oracle is the same program, with each operation that saves a tensor run on private copies of its input and
output. It shares no code with gradsafe. `make fuzz` runs many more examples.
"""

import gc
import os

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from loops import close, identical, rules

from gradsafe_plugins import Checker, GradSafeError

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "60"))
ITERATIONS = 4

SAVING = ["{a}.tanh()", "{a}.sin()", "{a} * {b}", "{a} @ {b}", "{a}.softmax(0)", "{a} * {w}", "{a} @ {w}.t()"]
ALIASING = ["{a}.t()", "{a}[:]", "{a}.view_as({a})", "{a}.detach()", "{a} + {b}", "{a}.flip(0)"]
# These writes save nothing themselves, so the oracle needs no change to them.
WRITES = [
    *("{a} += 0.5", "{a}.add_({b}.clone())", "{a}[1:] *= 0.5", "{a}[:, 0] = 0.25", "{a}.neg_()"),
    *("{a}.detach().mul_(0.5)", "{a}.data.add_(1)", "{a}.data[2].zero_()", "{w}.data.mul_(0.9)"),
    "torch.neg({a}.detach(), out={a}.detach())",
]
ENDINGS = [
    ["backward(0)", "backward(1)", "step(0)", "step(1)"],
    ["backward(0)", "step(0)", "backward(1)", "step(1)"],
    ["backward(1)", "step(1)", "backward(0)", "step(0)"],
]
statements = st.lists(
    st.tuples(st.sampled_from([*SAVING, *SAVING, *ALIASING, *WRITES]), *[st.integers(0, 5)] * 3), min_size=2, max_size=9
)


def source(program, ending, in_module, oracle):
    lines, names, write_lines = ["v0 = x * 1 + w0", "v1 = x.t() + w1"], ["v0", "v1"], set()
    for template, first, second, weight in program:
        operands = {"a": names[-1 - first % len(names)], "b": names[-1 - second % len(names)], "w": f"w{weight % 2}"}
        if template in WRITES:
            write_lines.add(len(lines) + 2)
            lines.append(template.format(**operands))
            continue
        if oracle and template in SAVING:
            template, operands = f"({template}).clone()", {key: f"{name}.clone()" for key, name in operands.items()}
        names.append(f"v{len(names)}")
        lines.append(f"{names[-1]} = {template.format(**operands)}")
    lines.append(f"return ({' + '.join(names[0::2])}).mean() + w0.sum(), ({' + '.join(names[1::2])}).mean() + w1.sum()")
    tail = [f"losses = {'Module(forward)' if in_module else 'forward'}(x, *weights)"]
    for action in ending:
        index = action[-2]
        if action.startswith("step"):
            write_lines.add(len(lines) + len(tail) + 3)
            tail.append(f"optimizers[{index}].step()")
        else:
            tail.append(f"losses[{index}].backward(inputs=[weights[{index}]], retain_graph=True)")
    text = ["def forward(x, w0, w1):", *(f"    {line}" for line in lines), "def iterate(x, weights, optimizers):"]
    return "\n".join([*text, *(f"    {line}" for line in tail)]), write_lines


class Module(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def run(text):
    namespace = {"torch": torch, "Module": Module}
    exec(compile(text, "<program>", "exec"), namespace)
    torch.manual_seed(0)
    weights = [torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.05) for weight in weights]
    gradients = []
    for _ in range(ITERATIONS):
        for weight in weights:
            weight.grad = None
        namespace["iterate"](torch.randn(3, 3, dtype=torch.float64), weights, optimizers)
        gradients += [weight.grad for weight in weights]
    return gradients


@settings(
    max_examples=EXAMPLES,
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(statements, st.sampled_from(ENDINGS), st.booleans(), st.sampled_from([2, "all"]))
def test_gradients_equal_the_oracles(program, ending, in_module, check_iters):
    # Hypothesis's records grow with each example, and every start of a checker would search them.
    gc.collect()
    gc.freeze()
    text, write_lines = source(program, ending, in_module, oracle=False)
    try:
        expected = run(source(program, ending, in_module, oracle=True)[0])
    except RuntimeError:
        return  # not a legal program, whatever is saved
    try:
        stock = run(text)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error), text
        stock = None
    try:
        with Checker(check_iters=check_iters) as checker:
            got = run(text)
    except GradSafeError as error:
        raise AssertionError(text) from error

    assert close(got, expected), text
    findings = checker.report.findings
    assert set(rules(checker.report)) <= {"saved-tensor-mutated", "step-before-backward"}, text
    assert {finding.culprit.line for finding in findings} <= write_lines, text
    if stock is None or not close(stock, expected):
        assert findings, text
    elif ".data" not in text:  # a changed value may happen not to move the gradient; it is a finding all the same
        assert not findings and identical(got, stock), text
