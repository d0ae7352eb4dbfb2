"""The property: the gradient equals the oracle's or the run stops, and a correct program is left alone."""

import re
from dataclasses import dataclass, replace

import torch
from fuzz.programs import Program
from fuzz.runs import FILE, VALUES_PER_ITERATION, Run, run_checked, run_oracle, run_stock

from gradsafe_plugins import GradSafeError

PASSES = ("untouched", "repaired", "stopped", "missed-as-stock", "stopped in doubt", "illegal")
FAILURES = ("WRONG", "false alarm", "wrong culprit", "crash")

_BLAME_A_WRITE = ("saved-tensor-mutated", "step-before-backward")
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
    if outcome == "WRONG" and is_wrong_without_its_writes(program, device):
        outcome, reason = "illegal", "stock PyTorch is wrong with the writes taken out"
    return Verdict(outcome, reason, program, oracle, stock, checked)


def outcome_of(program, oracle, stock, checked):
    """The outcome of three runs of one program, and the reason for it."""
    error = checked.error
    if error is not None and not _is_a_stop(error, stock):
        return "crash", f"{type(error).__name__}: {_first_line(error)}"
    # What was applied before a stop counts too.
    missed = not _agrees_so_far(program, checked, oracle)
    if missed and not _is_documented_miss(program, oracle, stock, checked):
        claim = "with a finding" if checked.findings else "without a finding"
        return "WRONG", f"{claim}, where stock {'raises' if stock.error else 'is silent'}"
    if _must_be_left_alone(program, oracle, stock):
        if error is not None and _cannot_be_told_from_a_fault(program, checked):
            return "stopped in doubt", _stop_reason(checked)
        if error is not None or checked.findings:
            return "false alarm", f"{'stop' if error else 'finding'}: {_rules(checked)}"
        if not _identical_so_far(checked, stock):
            return "false alarm", "not bit-identical to stock"
    for finding in checked.findings:
        if finding.rule in _BLAME_A_WRITE and finding.culprit and _line_of(finding.culprit) not in program.write_lines:
            return "wrong culprit", finding.rule
    if error is not None:
        return "stopped", _stop_reason(checked)
    if missed:
        return "missed-as-stock", _excuse(program, oracle, checked)
    if checked.findings:
        return "repaired", _rules(checked)
    return "untouched", "" if is_exact(program, stock, oracle) else "exact, without a finding"


def _must_be_left_alone(program, oracle, stock):
    # Without room for a copy, nobody can tell that a write put the same values back.
    undecidable = "cap" in program.features and oracle.saw_a_version_move
    # An overwritten value may happen not to move the gradient; it is a fault all the same.
    return is_exact(program, stock, oracle) and not oracle.overwritten and not undecidable


def _cannot_be_told_from_a_fault(program, checked):
    """One of two weights in a flat buffer is written, and neither a copy nor a tap shows which."""
    reason = _stop_reason(checked)
    untapped = "passed no tap" in reason and "saved-hooks" in program.features
    uncopied = ("no room" in reason and program.plot == "late-step") or (
        "recomputes part of the graph" in reason and "cap" in program.features
    )
    return any(feature.startswith("flat_") for feature in program.features) and (untapped or uncopied)


def _is_a_stop(error, stock):
    if isinstance(error, GradSafeError):
        return type(error).__name__ != "InternalError"
    return stock.error is not None and bool(_STOCK_CAUGHT_A_WRITE.search(str(error)))


def _is_documented_miss(program, oracle, stock, checked):
    claims = [finding for finding in checked.findings if finding.outcome != "stopped"]
    if not claims and stock.error is None and _rebinds_what_a_backward_saved(program):
        return True
    if checked.findings and _is_missed_before_any_finding(program, oracle, stock, checked):
        return True
    ends_like_stock = checked.error is not None or stock.error is None
    # A recomputation is given its old values even where nothing shows that it needed them, but only in the window.
    like_stock = _identical_so_far(checked, stock) or (
        "recomputation" in oracle.overwritten and _agrees_in_window(program, checked, oracle)
    )
    # Asking a worker for its clock moves its count of nodes, and with it the last bits.
    like_stock |= "thread" in oracle.overwritten and _agrees_so_far(program, checked, stock)
    return bool(not claims and ends_like_stock and like_stock and _excuse(program, oracle, checked))


def _is_missed_before_any_finding(program, oracle, stock, checked):
    """The run has left the oracle's path just as stock has, and only a later occurrence is within sight."""
    unclaimed = _cut_to(checked, checked.values_before_finding)
    before_late = _cut_to(checked, program.start * VALUES_PER_ITERATION)
    is_out_of_sight = _is_past_the_tripwire(program) and (
        oracle.overwritten == {"thread"} or _agrees_so_far(program, before_late, oracle)
    )
    return is_out_of_sight and not _agrees_so_far(program, unclaimed, oracle) and _identical_so_far(unclaimed, stock)


def _is_past_the_tripwire(program):
    """It cannot tell whether another thread's save came before a silent write."""
    return program.has_fault_after_window and (not program.settings["always_on"] or "thread" in program.features)


def _rebinds_what_a_backward_saved(program):
    """Under hooks such a slot keeps the old data, so the window is exact and sees no fault."""
    return "create_graph" in program.text and ".data = " in program.text


def _agrees_in_window(program, run, oracle):
    window = program.settings["check_iters"]
    return window != "all" and _agrees_so_far(program, _cut_to(run, window * VALUES_PER_ITERATION), oracle)


def _excuse(program, oracle, checked):
    """Why a fault of this program may be out of the checker's sight; empty if it may not."""
    unsaved = sorted(oracle.overwritten - {"slot"})
    if program.plot == "unseen-write":
        return "a write that moves no version and passes no tap"
    if not checked.findings and _rebinds_what_a_backward_saved(program):
        return "`.data =` on a tensor that a backward saved"
    before_late = _cut_to(checked, program.start * VALUES_PER_ITERATION)
    if _is_past_the_tripwire(program) and _agrees_so_far(program, before_late, oracle):
        return "a silent fault after the window, " + (
            "with threads" if program.settings["always_on"] else "no tripwire"
        )
    return f"read only by: {', '.join(unsaved)}" if unsaved else ""


def is_wrong_before_any_overwrite(program, stock, oracle):
    """As when a reentrant backward adds into a `.grad` that shares memory with the gradient it was handed."""
    return not _agrees_so_far(program, stock, _cut_to(oracle, oracle.values_before_overwrite))


def is_wrong_without_its_writes(program, device):
    """The same fault of PyTorch's, where a write of the forward comes too early for `is_wrong_before_any_overwrite`."""
    bare = program.without_forward_writes()
    return is_wrong_before_any_overwrite(bare, run_stock(bare, device), run_oracle(bare, device))


def is_exact(program, run, oracle):
    return run.error is None and _agrees_so_far(program, run, oracle)


def _agrees_so_far(program, run, oracle):
    # Sums are taken in another order, and in bfloat16 a last bit is worth 0.4%.
    tolerance = 1e-2 if "autocast" in program.features else 1e-8
    return all(
        got.shape == expected.shape and (got - expected).abs().max() <= tolerance * (expected.abs().max() + 0.01)
        for got, expected in zip(run.values, oracle.values)
    )


def _cut_to(run, count):
    """The run with only its first `count` values."""
    return replace(run, values=run.values[:count])


def _identical_so_far(run, stock):
    return len(run.values) <= len(stock.values) and all(map(torch.equal, run.values, stock.values))


def _line_of(site):
    """The innermost line of the program itself."""
    lines = [frame.line for frame in [*site.stack, site] if frame.file == FILE]
    return lines[-1] if lines else None


def _rules(run):
    return ", ".join(sorted({finding.rule for finding in run.findings}))


def _stop_reason(run):
    if not isinstance(run.error, GradSafeError):
        return "PyTorch's own error"
    stopped = [finding.message for finding in run.findings if finding.outcome == "stopped"]
    last_clause = stopped[0].rpartition("; ")[2] if stopped else _first_line(run.error)
    return re.sub(r"\d+", "N", re.sub(r"\w+Backward\d*", "a node", last_clause))


def _first_line(error):
    return str(error).partition("\n")[0][:120]
