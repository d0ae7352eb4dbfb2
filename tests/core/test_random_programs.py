"""Random programs against an oracle that copies all that backward reads. `python -m fuzz` runs many more."""

from dataclasses import replace

import pytest
import torch
from fuzz.features import available_on
from fuzz.programs import PLOTS, draw_program
from fuzz.runs import run_oracle, run_stock
from fuzz.summaries import Tally, describe
from fuzz.verdicts import is_exact, is_wrong_before_any_overwrite, is_wrong_without_its_writes, judge, outcome_of

PROGRAMS = 300
BATCH = 50
CPU = torch.device("cpu")


def programs_for(device, seeds=range(PROGRAMS)):
    return [draw_program(seed, available_on(device)) for seed in seeds]


@pytest.mark.parametrize("first_seed", range(0, PROGRAMS, BATCH))
def test_the_gradient_equals_the_oracles_or_the_run_stops(device, first_seed):
    verdicts = [judge(program, device) for program in programs_for(device, range(first_seed, first_seed + BATCH))]
    tally = Tally()
    for verdict in verdicts:
        tally.add(verdict)

    failures = [verdict for verdict in verdicts if verdict.failed]
    assert not failures, f"{tally}\n\n{describe(failures[0])}"
    # Stopping every run, or drawing only harmless programs, would satisfy the property too.
    assert tally.count("repaired") > tally.count("stopped"), str(tally)
    assert tally.count("illegal") <= BATCH // 10, str(tally)


def test_a_program_depends_on_nothing_but_its_seed():
    assert programs_for(CPU) == programs_for(CPU, reversed(range(PROGRAMS)))[::-1]


def test_the_seeded_programs_use_every_plot_and_every_feature_of_this_torch():
    programs = programs_for(CPU)
    used = {feature for program in programs for feature in program.features}

    assert {program.plot for program in programs} == set(PLOTS)
    assert used >= {*available_on(CPU), "nested-checkpoints", "write-in-block", "closure-step", "by-hand", "cap"}


def test_the_oracle_agrees_with_stock_pytorch_where_nothing_is_overwritten(device):
    correct = [program for program in programs_for(device, range(1000)) if program.plot == "no-fault"]

    disagreeing = [p.seed for p in correct if not is_exact(p, run_stock(p, device), run_oracle(p, device))]

    assert correct and not disagreeing


def test_a_silently_wrong_gradient_fails_the_property():
    runs = ((p, run_oracle(p, CPU), run_stock(p, CPU)) for p in programs_for(CPU) if p.plot == "mixed")
    program, oracle, stock = next(
        (program, oracle, stock)
        for program, oracle, stock in runs
        if oracle.overwritten == {"slot"} and stock.error is None and not is_exact(program, stock, oracle)
    )
    stopped_too_late = replace(stock, error=RuntimeError("modified by an inplace operation"))

    assert outcome_of(program, oracle, stock, checked=stock)[0] == "WRONG"
    assert not is_wrong_without_its_writes(program, CPU)
    assert outcome_of(program, oracle, stopped_too_late, checked=stopped_too_late)[0] == "WRONG"


def test_a_program_is_set_aside_only_if_stock_pytorch_errs_before_the_overwrite():
    late = (p for p in programs_for(CPU, range(1000)) if p.plot == "late-write")
    program, oracle, stock = next(
        (program, oracle, stock)
        for program, oracle, stock in ((p, run_oracle(p, CPU), run_stock(p, CPU)) for p in late)
        if stock.error is None and not is_exact(program, stock, oracle)
    )
    wrong_from_the_start = replace(stock, values=[value + 1 for value in stock.values])

    assert not is_wrong_before_any_overwrite(program, stock, oracle)
    assert is_wrong_before_any_overwrite(program, wrong_from_the_start, oracle)
