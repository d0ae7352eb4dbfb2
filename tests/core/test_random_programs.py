"""Random programs against an oracle that copies all that backward reads. `python -m fuzz` runs many more."""

import pytest
import torch
from fuzz import expectations
from fuzz.expectations import CI_SEEDS
from fuzz.features import TORCH, available_on
from fuzz.programs import HEALTHY_PLOTS, PLOTS, draw_program
from fuzz.runs import run_oracle, run_stock
from fuzz.summaries import describe, in_one_line
from fuzz.verdicts import is_exact, judge
from fuzz.vocabulary import OFFLOADING_CALLS

BATCH = 50
CPU = torch.device("cpu")


def programs_for(device, seeds=CI_SEEDS):
    return [draw_program(seed, available_on(device)) for seed in seeds]


def is_known_to_fail(verdict):
    """Before torch 2.5 a copy shares its original's version. So this one, rightly stopped, has an extra finding."""
    return TORCH < (2, 5) and (verdict.program.seed, verdict.reason) == (105, "saved-tensor-mutated names no line")


@pytest.mark.parametrize("first_seed", CI_SEEDS[::BATCH])
def test_each_seed_passes_with_its_recorded_outcome(device, first_seed):
    batch = slice(first_seed, first_seed + BATCH)
    verdicts = [judge(program, device) for program in programs_for(device, CI_SEEDS[batch])]

    failures = [verdict for verdict in verdicts if verdict.failed and not is_known_to_fail(verdict)]
    assert not failures, "\n".join([*map(in_one_line, failures), "", describe(failures[0])])
    if not expectations.path_for(device).exists():
        # Stopping every run, or drawing only illegal programs, would pass the judge too.
        outcomes = [verdict.outcome for verdict in verdicts]
        assert outcomes.count("repaired") >= BATCH // 6
        assert outcomes.count("illegal") <= BATCH // 10
    else:
        lines = [expectations.line_for(verdict) for verdict in verdicts]
        assert lines == expectations.read(device)[batch], "if this is intended, run `python -m fuzz --record`"


def test_a_program_depends_on_nothing_but_its_seed():
    assert programs_for(CPU) == programs_for(CPU, reversed(CI_SEEDS))[::-1]


def test_the_seeded_programs_use_every_plot_and_every_feature_of_this_torch():
    programs = programs_for(CPU)
    used = {feature for program in programs for feature in program.features}

    assert {program.plot for program in programs} == set(PLOTS)
    assert used >= {*available_on(CPU), "nested-checkpoints", "write-in-block", "closure-step", "by-hand", "cap"}
    assert used >= {*OFFLOADING_CALLS, "new-training-thread", "old-training-thread"}


def test_the_oracle_agrees_with_stock_pytorch_where_nothing_is_overwritten(device):
    correct = [program for program in programs_for(device) if program.plot in HEALTHY_PLOTS]
    runs = [(program, run_stock(program, device), run_oracle(program, device)) for program in correct]

    disagreeing = [p.seed for p, stock, oracle in runs if oracle.guilty_lines or not is_exact(p, stock, oracle)]

    assert correct and not disagreeing
