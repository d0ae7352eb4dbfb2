"""The judge, which compares a program's checked run with its oracle and with stock PyTorch.

1. A run records every step, unless it stops. What it records is finite and equals the oracle's.
2. A correct program gets no finding and no stop, has stock PyTorch's bits, and keeps no more activations alive.
3. A run that stops, or that differs from stock PyTorch, has a finding that says so.
4. A finding comes no earlier than the fault, and names a line that the oracle saw write to what a backward read.
5. A run stops only where a copy of a saved tensor may not be enough, or cannot be made.

`_excuse` holds the only exceptions to the first rule. None lets a run be called clean that was wrong in the window.
"""

import re
from dataclasses import dataclass, replace

import torch
from fuzz.features import CHECKPOINTS, TORCH
from fuzz.programs import Program
from fuzz.runs import FILE, VALUES_PER_ITERATION, Run, run_checked, run_oracle, run_stock
from fuzz.source import Write
from fuzz.vocabulary import KEEPERS

from gradsafe_plugins import GradSafeError

PASSES = ("untouched", "repaired", "stopped", "missed-as-stock", "illegal")
FAILURES = ("WRONG", "broken", "unreported", "false alarm", "disturbed", "wrong culprit", "needless stop", "crash")

_BLAME_A_WRITE = ("saved-tensor-mutated", "step-before-backward")
_DIFFERS = "recomputation-differs"
_STOCK_CAUGHT_A_WRITE = re.compile("modified by an inplace operation|has been mutated|torch.utils.checkpoint: ")


@dataclass
class Verdict:
    outcome: str
    reason: str
    program: Program
    oracle: Run
    stock: Run = None
    checked: Run = None

    @property
    def failed(self):
        return self.outcome in FAILURES

    @property
    def faulty(self):
        """Whether stock PyTorch raises or is silently wrong."""
        return self.outcome != "illegal" and not is_exact(self.program, self.stock, self.oracle)


def judge(program, device):
    oracle = run_oracle(program, device)
    if oracle.error is not None:
        return Verdict("illegal", _first_line(oracle.error), program, oracle)
    if not all(value.abs().max() < 30 for value in oracle.values):
        return Verdict("illegal", "it diverges, which magnifies rounding", program, oracle)
    stock = run_stock(program, device)
    if stock.error is not None and not _STOCK_CAUGHT_A_WRITE.search(str(stock.error)):
        return Verdict("illegal", _first_line(stock.error), program, oracle, stock)
    if is_wrong_before_any_overwrite(program, stock, oracle):
        return Verdict("illegal", "stock PyTorch is wrong before anything is overwritten", program, oracle, stock)
    checked = run_checked(program, device)
    outcome, reason = outcome_of(program, oracle, stock, checked)
    # A finding of an overwritten gradient is true where PyTorch itself has overwritten one.
    if (outcome == "WRONG" or "incoming-gradient-mutated" in _rules(checked)) and is_wrong_without_its_writes(
        program, device
    ):
        outcome, reason = "illegal", "stock PyTorch is wrong with the writes taken out"
    return Verdict(outcome, reason, program, oracle, stock, checked)


def outcome_of(program, oracle, stock, checked):
    """Return the outcome of three runs of one program, and the reason for it."""
    if checked.error is not None and not _is_a_stop(checked.error, stock):
        return "crash", f"{type(checked.error).__name__}: {_first_line(checked.error)}"
    if reason := _why_broken(oracle, checked):
        return "broken", reason
    # What was applied before a stop counts too.
    missed = not _agrees_so_far(program, checked, oracle)
    excuse = _excuse(program, oracle, stock, checked) if missed else ""
    if missed and not excuse:
        claim = "with a finding" if checked.findings else "without a finding"
        return "WRONG", f"{claim}, where stock {'raises' if stock.error else 'is silent'} ({_ways(oracle)})"
    for outcome, why in (
        ("false alarm", _why_false_alarm),
        ("disturbed", _why_disturbed),
        ("unreported", _why_unreported),
        ("wrong culprit", _why_wrong_culprit),
        ("needless stop", _why_needless_stop),
    ):
        if reason := why(program, oracle, stock, checked):
            return outcome, reason
    if missed:
        return "missed-as-stock", excuse
    if checked.error is not None:
        return "stopped", _stop_reason(checked)
    return "repaired" if checked.findings else "untouched", _rules(checked)


def _is_a_stop(error, stock):
    if isinstance(error, GradSafeError):
        return type(error).__name__ != "InternalError"
    return stock.error is not None and bool(_STOCK_CAUGHT_A_WRITE.search(str(error)))


def _is_correct(program, oracle, stock):
    # An overwritten value may happen not to move the gradient; it is a fault all the same.
    return not oracle.overwritten and is_exact(program, stock, oracle)


def _why_broken(oracle, checked):
    count, expected = len(checked.values), len(oracle.values)
    if count > expected or (count < expected and checked.error is None):
        return f"it recorded {count} values of {expected}"
    if not all(value.isfinite().all() for value in checked.values):
        return "it recorded NaN or infinity"
    return ""


def _excuse(program, oracle, stock, checked):
    """Return why the checker could not see the fault that made this run wrong, or "" if it should have seen it."""
    unclaimed = _cut_to(checked, checked.values_before_finding) if checked.findings else checked
    if _agrees_so_far(program, unclaimed, oracle) or not _identical_so_far(unclaimed, stock):
        return ""
    guilty, window = _guilty_writes(program, oracle), program.settings["check_iters"]
    in_window = checked if window == "all" else _cut_to(checked, window * VALUES_PER_ITERATION)
    is_late = _agrees_so_far(program, in_window, oracle)
    if not is_late and not (checked.findings or checked.blind_spots):
        return ""
    if is_late and Write.UNSEEN in guilty:
        return "after the window, a write that moves no version and goes around the wrappers"
    if is_late and "differing" in program.features:
        return "after the window, a recomputation that differs"
    is_unsaved = "recomputation" in oracle.overwritten and len(checked.values) <= oracle.values_before_saved_reads
    repairs = any(finding.outcome == "repaired" for finding in checked.findings)
    if is_late and not repairs and is_unsaved and TORCH < (2, 0):
        return "after the window, a tensor that a recomputation reads and does not save, which torch 1 does not show"
    # Such code may be meant to see the new values, so gradsafe stops for it only where it would otherwise repair.
    is_kept = is_unsaved and "keeper-in-checkpoint" in program.features  # a recomputation only hands it on
    is_kept = is_kept or (oracle.with_live_closures and _agrees_so_far(program, checked, oracle.with_live_closures))
    if not repairs and (is_kept or len(checked.values) <= oracle.values_before_autograd_reads):
        return "a tensor that only a Function's ctx or a hook's closure holds"
    before_late = _cut_to(checked, program.start * VALUES_PER_ITERATION)
    is_right_before = len(before_late.values) <= oracle.values_before_autograd_reads
    if program.has_unchecked_fault and (is_right_before or _agrees_so_far(program, before_late, oracle)):
        return "a silent fault after the window, with always_on=False"
    return ""


def _why_false_alarm(program, oracle, stock, checked):
    if checked.error is None and not checked.findings:
        return ""
    alarm = f"{'a stop' if checked.error else 'a finding'} ({_rules(checked) or 'no rule'})"
    if "differing" in program.features and _rules(checked) == _DIFFERS:
        return ""  # whether or not the difference reaches a gradient
    if _is_correct(program, oracle, stock):
        return f"{alarm} in a correct program"
    may_differ = "differing" in program.features or "recomputation" in oracle.overwritten
    if any(finding.rule not in (*_BLAME_A_WRITE, *[_DIFFERS] * may_differ) for finding in checked.findings):
        return f"{alarm} in a program whose only faults are writes"
    quiet = checked.values_before_finding if checked.findings else len(checked.values)
    innocent = min(oracle.values_before_guilt, len(stock.values))
    if quiet // VALUES_PER_ITERATION < innocent // VALUES_PER_ITERATION:
        return f"{alarm} in an iteration before the first fault"
    return ""


def _why_disturbed(program, oracle, stock, checked):
    if not _is_correct(program, oracle, stock):
        return ""
    if not _identical_so_far(checked, stock):
        return "it is not bit-identical to stock"
    if any(count > bare for count, bare in zip(checked.live_activations, stock.live_activations)):
        return "offloaded activations stay alive"
    return ""


def _why_unreported(program, oracle, stock, checked):
    outcomes = {finding.outcome for finding in checked.findings}
    if checked.error is not None:
        return "" if "stopped" in outcomes else "it stopped, and no finding says so"
    if outcomes - {"repaired"}:
        return "it ran to the end with a finding that was not repaired"
    # Under hooks, what a `create_graph` backward saves keeps its data after `.data =`, so the run is exact anyway.
    if not outcomes and stock.error is None and "create-graph" in program.features and ".data = " in program.text:
        return ""
    if not outcomes and (stock.error is not None or not _identical_so_far(checked, stock)):
        return f"it differs from stock without a finding ({_ways(oracle)})"
    return ""


def _why_wrong_culprit(program, oracle, stock, checked):
    for finding in checked.findings:
        if finding.culprit is None:
            # With `always_on=False`, nothing intercepts a late write unless a repair has kept the checks on.
            unchecked = program.has_unchecked_fault and checked.values_before_finding >= (
                program.start * VALUES_PER_ITERATION
            )
            if (
                not unchecked
                and not _may_lose_a_write(program, checked)
                and _guilty_writes(program, oracle) <= {Write.WRAPPED}
            ):
                return f"{finding.rule} names no line"
        elif finding.rule == _DIFFERS and culprit_line(finding) not in program.write_lines:
            if not re.search(r"reentrant|selective|Recompute", program.text.splitlines()[culprit_line(finding) - 1]):
                return f"{finding.rule} names neither a write nor a checkpoint"
        elif culprit_line(finding) not in oracle.guilty_lines:
            return f"{finding.rule} names a line that overwrote nothing that a backward read"
    return ""


def _why_needless_stop(program, oracle, stock, checked):
    may_stop = (
        # The backward may read a tensor other than through autograd, or need its old place in the graph.
        program.features & {*CHECKPOINTS, *KEEPERS, "create-graph"}
        # The old values may be gone before a copy is made.
        or "cap" in program.features
        or program.has_unchecked_fault
        or _may_lose_a_write(program, checked)
        or _guilty_writes(program, oracle) - {Write.WRAPPED}
    )
    return _stop_reason(checked) if checked.error is not None and not may_stop else ""


def _may_lose_a_write(program, checked):
    """Whether a wrapped write may move a saved tensor's version with no copy, as docs/limits.md says a few can."""
    rebinds = ".data = " in program.text  # a later write reaches only the new data
    # Its method was looked up before the first save.
    is_early = ".cos())" in program.text and len(checked.values) < VALUES_PER_ITERATION
    # On torch 1, the copy that a recomputation is handed shares the version counter of its original.
    shares = TORCH < (2, 0) and "nested-checkpoints" in program.features
    return (rebinds or is_early or shares) and any(
        "cannot intercept" in finding.message for finding in checked.findings
    )


def _guilty_writes(program, oracle):
    return {program.write_lines[line] for line in oracle.guilty_lines}


def is_wrong_before_any_overwrite(program, stock, oracle):
    """PyTorch is, for one, when a reentrant backward adds into a `.grad` that shares memory with its own gradient."""
    before = _cut_to(stock, oracle.values_before_overwrite)
    return "differing" not in program.features and not _agrees_so_far(program, before, oracle)


def is_wrong_without_its_writes(program, device):
    """Look for the same fault of PyTorch's where a write comes too early for `is_wrong_before_any_overwrite`."""
    bare = program.without_forward_writes()
    return is_wrong_before_any_overwrite(bare, run_stock(bare, device), run_oracle(bare, device))


def is_exact(program, run, oracle):
    return run.error is None and len(run.values) == len(oracle.values) and _agrees_so_far(program, run, oracle)


def _agrees_so_far(program, run, oracle):
    # Sums are taken in another order, and in bfloat16 a last bit is worth 0.4%.
    tolerance = 1e-2 if "autocast" in program.features else 1e-8

    def agree(got, expected):
        if got.shape != expected.shape or got.dtype != expected.dtype:
            return False
        return torch.equal(got, expected) or (got - expected).abs().max() <= tolerance * (expected.abs().max() + 0.01)

    return len(run.values) <= len(oracle.values) and all(map(agree, run.values, oracle.values))


def _identical_so_far(run, stock):
    return len(run.values) <= len(stock.values) and all(map(torch.equal, run.values, stock.values))


def _cut_to(run, count):
    """Return the run with only its first `count` values."""
    return replace(run, values=run.values[:count])


def culprit_line(finding):
    """Return the innermost line of the program itself in the culprit's stack, or None."""
    frames = [*finding.culprit.stack, finding.culprit] if finding.culprit else []
    return next((frame.line for frame in reversed(frames) if frame.file == FILE), None)


def _ways(oracle):
    return "overwritten: " + (", ".join(sorted(oracle.overwritten)) or "nothing")


def _rules(run):
    return ", ".join(sorted({finding.rule for finding in run.findings}))


def _stop_reason(run):
    """Return the last clause of the stop's message, without the details that differ between programs."""
    message = next(finding.message for finding in run.findings if finding.outcome == "stopped")
    last_clause = " ".join(message.rpartition("; ")[2].split())
    return re.sub(r"\d+", "N", re.sub(r"\w+Backward\d*", "a node", last_clause)) or "no reason given"


def _first_line(error):
    return str(error).partition("\n")[0][:120]
