"""The judge of the random programs is given invented results. No checker runs here."""

import functools
from dataclasses import replace

import pytest
import torch
from fuzz import verdicts
from fuzz.features import CALLBACKS, available_on
from fuzz.programs import draw_program
from fuzz.runs import FILE, VALUES_PER_ITERATION, Run, run_oracle, run_stock
from fuzz.source import Write
from fuzz.verdicts import FAILURES, is_exact, is_wrong_before_any_overwrite, is_wrong_without_its_writes, outcome_of

from gradsafe_plugins import Finding, GradSafeError, Site

CPU = torch.device("cpu")
STOP = GradSafeError("gradsafe stopped the run")


class Case:
    """A generated program with its real oracle and stock runs, for which a test invents the checked run."""

    def __init__(self, seed):
        self.program = draw_program(seed, available_on(CPU))

    @functools.cached_property
    def oracle(self):
        return run_oracle(self.program, CPU)

    @functools.cached_property
    def stock(self):
        return run_stock(self.program, CPU)

    @property
    def is_silently_wrong(self):
        return self.stock.error is None and not is_exact(self.program, self.stock, self.oracle)

    def outcome(self, checked, **changes_to_program):
        return outcome_of(replace(self.program, **changes_to_program), self.oracle, self.stock, checked)[0]

    def finding(self, outcome, line=None):
        line = line or min(self.oracle.guilty_lines)
        return Finding("saved-tensor-mutated", "error", outcome, "a message", "advice", culprit=Site(FILE, line))

    def repair(self, **changes):
        """Return the run of a checker that repairs the fault and names it, with these changes."""
        before = self.oracle.values_before_guilt
        return replace(Run(self.oracle.values, None, [], [self.finding("repaired")], before), **changes)

    def stop(self, **changes):
        """Return the run of a checker that stops at the fault and names it, with these changes."""
        values = self.stock.values[: self.oracle.values_before_guilt]
        return replace(self.repair(values=values, error=STOP, findings=[self.finding("stopped")]), **changes)


def first_case(plot, condition):
    cases = (case for case in map(Case, range(5000)) if case.program.plot == plot)
    return next(case for case in cases if case.oracle.error is None and condition(case))


def is_repairable(case):
    """Whether a copy of a saved tensor is enough to repair it, and nothing stands in the way of that copy."""
    plain = not case.program.features & {*CALLBACKS, "create-graph", "autocast", "unwrapped", "pointer", "cap"}
    return plain and case.program.settings["always_on"] and case.oracle.overwritten == {"saved"}


@pytest.fixture(scope="module")
def healthy():
    return first_case("offloading", lambda case: True)


@pytest.fixture(scope="module")
def silent():
    return first_case("mixed", lambda case: is_repairable(case) and case.is_silently_wrong)


@pytest.fixture(scope="module")
def loud():
    return first_case("mixed", lambda case: is_repairable(case) and case.stock.error is not None)


@pytest.fixture(scope="module")
def late():
    def begins_after_the_window(case):
        return case.program.settings["check_iters"] != "all" and is_repairable(case) and case.is_silently_wrong

    return first_case("late-write", begins_after_the_window)


@pytest.fixture(scope="module")
def unseen():
    def is_unseen(case):
        return Write.UNSEEN in case.program.write_lines.values() and case.is_silently_wrong

    return first_case("unseen-write", is_unseen)


@pytest.fixture(params=["silent", "loud", "late"])
def faulty(request):
    return request.getfixturevalue(request.param)


def always_off(case):
    return {**case.program.settings, "always_on": False}


def with_last_value(run, change):
    return replace(run, values=[*run.values[:-1], change(run.values[-1])])


def test_a_correct_program_that_is_left_alone_passes(healthy):
    assert healthy.outcome(healthy.stock) == "untouched"


def test_an_exact_repair_that_names_the_write_passes(faulty):
    assert faulty.outcome(faulty.repair()) == "repaired"


@pytest.mark.parametrize("feature", ["cap", "ctx", "tensor-hook", "reentrant"])
def test_a_stop_that_names_the_write_passes_only_where_a_repair_may_be_impossible(faulty, feature):
    assert faulty.outcome(faulty.stop(), features={feature}) == "stopped"
    assert faulty.outcome(faulty.stop()) == "needless stop"


@pytest.mark.parametrize("count", [0, 1, -1])
def test_an_empty_or_short_result_fails(healthy, faulty, count):
    assert healthy.outcome(Run(healthy.stock.values[:count])) == "broken"
    assert faulty.outcome(faulty.repair(values=faulty.oracle.values[:count])) == "broken"
    assert not is_exact(healthy.program, Run(healthy.stock.values[:count]), healthy.oracle)


def test_a_long_result_fails(faulty):
    assert faulty.outcome(faulty.repair(values=faulty.oracle.values * 2)) == "broken"


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_fails_even_where_a_miss_is_excused(healthy, late, unseen, number):
    def spoiled(run):
        return with_last_value(run, lambda value: value + number)

    assert healthy.outcome(spoiled(healthy.stock)) == "broken"
    assert late.outcome(spoiled(late.repair())) == "broken"
    assert late.outcome(spoiled(late.stock), settings=always_off(late)) == "broken"
    assert unseen.outcome(spoiled(unseen.stock)) == "broken"


@pytest.mark.parametrize("change", [lambda value: value + 1e-6, lambda value: value[None], torch.Tensor.float])
def test_an_inexact_repair_fails(faulty, change):
    assert faulty.outcome(with_last_value(faulty.repair(), change)) == "WRONG"


def test_a_repair_without_a_finding_that_says_so_fails(faulty):
    assert faulty.outcome(faulty.repair(findings=[])) == "unreported"
    assert faulty.outcome(faulty.repair(findings=[faulty.finding("flagged")])) == "unreported"
    assert faulty.outcome(faulty.repair(findings=[faulty.finding("stopped")])) == "unreported"


def test_a_stop_without_a_finding_that_says_so_fails(faulty):
    assert faulty.outcome(faulty.stop(findings=[]), features={"cap"}) == "unreported"
    assert faulty.outcome(faulty.stop(findings=[faulty.finding("repaired")]), features={"cap"}) == "unreported"


def test_pytorchs_own_error_without_a_finding_fails(loud):
    assert loud.outcome(loud.stock) == "unreported"


def test_any_other_exception_is_a_crash(faulty):
    assert faulty.outcome(faulty.stop(error=KeyError("key"))) == "crash"


def test_a_stop_after_a_wrong_gradient_was_applied_fails(silent):
    assert silent.outcome(silent.stop(values=silent.stock.values), features={"cap"}) == "WRONG"


def test_a_stop_or_a_finding_before_the_fault_begins_fails(late):
    assert late.outcome(late.stop(values=[], values_before_finding=0), features={"cap"}) == "false alarm"
    assert late.outcome(late.repair(values_before_finding=0)) == "false alarm"


def test_a_finding_of_another_rule_fails(faulty):
    leak = replace(faulty.finding("repaired"), rule="gradient-leak")

    assert faulty.outcome(faulty.repair(findings=[leak])) == "false alarm"


@pytest.mark.parametrize("features", [set(), {"cap", "saved-hooks", "flat_with_one_version"}])
def test_a_stop_or_a_finding_in_a_correct_program_fails(healthy, features):
    stop = replace(healthy.stock, error=STOP, findings=[healthy.finding("stopped", line=1)])
    repair = replace(healthy.stock, findings=[healthy.finding("repaired", line=1)])

    assert healthy.outcome(stop, features=features) == "false alarm"
    assert healthy.outcome(replace(stop, findings=[]), features=features) == "false alarm"
    assert healthy.outcome(repair, features=features) == "false alarm"


def test_other_bits_or_more_live_activations_in_a_correct_program_fail(healthy):
    rounded = with_last_value(healthy.stock, lambda value: torch.nextafter(value, value + 1))
    hoarding = replace(healthy.stock, live_activations=[count + 1 for count in healthy.stock.live_activations])

    assert healthy.outcome(rounded) == "disturbed"
    assert healthy.outcome(hoarding) == "disturbed"


def test_a_culprit_must_be_a_write_that_a_backward_would_have_seen(faulty):
    innocent = faulty.program.write_lines.keys() - faulty.oracle.guilty_lines
    guilty = faulty.finding("repaired")

    assert innocent
    for culprit in [None, Site(FILE, 1), Site("other.py", guilty.culprit.line), *(Site(FILE, n) for n in innocent)]:
        assert faulty.outcome(faulty.repair(findings=[guilty, replace(guilty, culprit=culprit)])) == "wrong culprit"


def test_a_culprit_may_be_missing_only_where_the_write_was_not_intercepted(late):
    stop = late.stop(findings=[replace(late.finding("stopped"), culprit=None)])

    assert late.outcome(stop, write_lines=dict.fromkeys(late.program.write_lines, Write.NOTICED)) == "stopped"
    assert late.outcome(stop, settings=always_off(late)) == "stopped"
    assert late.outcome(stop, features={"cap"}) == "wrong culprit"


def test_create_graph_beside_an_assignment_to_data_excuses_nothing(silent):
    text = f"{silent.program.text}\n# create_graph, w.data = w"

    assert silent.outcome(silent.stock, text=text) == "WRONG"
    assert silent.outcome(silent.repair(findings=[]), text=text) == "unreported"


@pytest.mark.parametrize("features", [set(), {"thread"}, {"new-training-thread"}])
def test_a_miss_of_a_saved_tensor_fails_on_any_thread(silent, late, features):
    for case in (silent, late):
        assert case.outcome(case.stock, features=features) == "WRONG"


def first_missed(ways):
    def is_read_only_so(case):
        is_wrapped = set(case.program.write_lines.values()) == {Write.WRAPPED}
        is_plain = "keeper-in-checkpoint" not in case.program.features
        return is_wrapped and is_plain and case.oracle.overwritten in ways and case.is_silently_wrong

    return first_case("mixed", is_read_only_so)


def test_what_only_a_ctx_or_a_closure_holds_may_be_a_blind_spot_but_never_clean_or_beside_a_repair():
    case = first_missed([{"ctx"}, {"closure"}])
    admitted = replace(case.stock, blind_spots=["a hook holds it"])

    assert case.outcome(admitted) == "missed-as-stock"
    assert case.outcome(case.stock) == "WRONG"
    assert case.outcome(with_last_value(admitted, lambda value: value + 1)) == "WRONG"
    assert case.outcome(case.repair(values=case.stock.values, values_before_finding=24)) == "WRONG"


def test_what_a_recomputation_reads_unsaved_may_not_be_missed_in_the_window():
    case = first_missed([{"recomputation"}])

    assert case.outcome(case.stock) == "WRONG"
    assert case.outcome(case.repair(values=case.stock.values, values_before_finding=24)) == "WRONG"


def test_a_write_that_only_a_checksum_shows_may_be_missed_only_after_the_window_and_as_stock_misses_it(unseen, late):
    hidden = dict.fromkeys(late.program.write_lines, Write.UNSEEN)

    assert unseen.outcome(unseen.stock) == "WRONG"
    assert late.outcome(late.stock, write_lines=hidden) == "missed-as-stock"
    assert late.outcome(with_last_value(late.stock, lambda value: value + 1), write_lines=hidden) == "WRONG"
    assert late.outcome(late.repair(values=late.stock.values), write_lines=hidden) == "WRONG"


def test_a_recomputation_that_differs_may_not_be_missed_and_must_be_blamed_on_a_checkpoint():
    case = first_case("differing", lambda case: not case.oracle.guilty_lines and case.is_silently_wrong)
    call = next(n for n, line in enumerate(case.program.text.splitlines(), 1) if "(block0, " in line)

    def stop_at(line):
        return Run([], STOP, [], [replace(case.finding("stopped", line), rule="recomputation-differs")])

    assert case.outcome(case.stock) == "WRONG"
    assert [case.outcome(stop_at(line)) for line in (call, 1)] == ["stopped", "wrong culprit"]


def test_always_on_false_excuses_only_a_late_fault_while_none_is_known(silent, late):
    known = late.repair(values=late.stock.values, values_before_finding=VALUES_PER_ITERATION)

    assert late.outcome(late.stock, settings=always_off(late)) == "missed-as-stock"
    assert late.outcome(late.stock, settings={**always_off(late), "check_iters": "all"}) == "WRONG"
    assert late.outcome(known, settings=always_off(late)) == "WRONG"
    assert silent.outcome(silent.stock, settings=always_off(silent)) == "WRONG"


def test_a_checker_that_does_nothing_fails_on_every_fault_that_can_be_seen(monkeypatch):
    monkeypatch.setattr(verdicts, "run_checked", run_stock)
    programs = [Case(seed).program for seed in range(100)]
    visible = [p for p in programs if not p.has_unchecked_fault and Write.UNSEEN not in p.write_lines.values()]

    judged = [verdict for verdict in (verdicts.judge(p, CPU) for p in visible) if verdict.faulty]
    outcomes = [verdict.outcome for verdict in judged if "saved" in verdict.oracle.overwritten]

    assert len(outcomes) > 25 and set(outcomes) <= set(FAILURES)


def test_a_program_is_set_aside_only_if_stock_pytorch_errs_without_the_overwrite(silent, late):
    wrong_from_the_start = replace(late.stock, values=[value + 1 for value in late.stock.values])

    assert not is_wrong_without_its_writes(silent.program, CPU)
    assert not is_wrong_before_any_overwrite(late.program, late.stock, late.oracle)
    assert is_wrong_before_any_overwrite(late.program, wrong_from_the_start, late.oracle)
