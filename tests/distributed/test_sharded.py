"""DeepSpeed, FSDP1 and FSDP2 on two real processes: through Checker, and each adapter that can run them on a CPU.

Every case of one launch is made by the same two ranks, and weights are compared bit for bit on each.
"""

import _thread
import importlib.util
import json
import os
import time
from pathlib import Path

import pytest
import torch
from distributed.ranks import HERE, two_ranks
from distributed.sharded_programs import ITERATIONS, LATE, WINDOW
from support import line_of

from gradsafe_plugins import Checker
from gradsafe_plugins.integrations.adapter import version_of

pytestmark = pytest.mark.skipif(version_of(torch) < (2, 6), reason="the worker needs FSDP2")

# DeepSpeed is kept out of the test environment, since the frameworks import it wherever they find it.
DEEPSPEED = HERE.parents[1] / ".venv-deepspeed"
FOLDERS = {
    "fsdp": [],
    "deepspeed": [DEEPSPEED],
    "adapters": [DEEPSPEED],
    "old-deepspeed": [DEEPSPEED / "old", DEEPSPEED],  # MMEngine imports a module that later releases have dropped
}
FRAMEWORKS = {"adapters": ["accelerate.state", "lightning.pytorch", "transformers"], "old-deepspeed": ["mmengine"]}
PROGRAMS, ENGINES, ADAPTERS = (HERE / f"sharded_{name}.py" for name in ("programs", "engines", "adapters"))
MUTATED, EARLY = "saved-tensor-mutated", "step-before-backward"

LAUNCHES = {name: {} for name in FOLDERS}


class Run:
    """A program under gradsafe; `settings=None` leaves gradsafe out. Making one adds it to its launch."""

    def __init__(self, engine, program, settings=(), launch=None, **arguments):
        self.engine, self.program, self.arguments = engine, program, arguments
        by_engine = "deepspeed" if engine.startswith("zero") else "fsdp"
        self.launch = launch or ("adapters" if program.startswith("with_") else by_engine)
        settings = None if settings is None else {"check_iters": WINDOW, **dict(settings)}
        self.text = json.dumps({"engine": engine, "program": program, "arguments": arguments, "settings": settings})
        self.id = "-".join([engine, program, *(f"{name}={value}" for name, value in arguments.items())])
        LAUNCHES[self.launch][self.text] = self

    def twin(self, program=None, **arguments):
        """The correct program, without gradsafe."""
        kept = {} if program else {name: value for name, value in self.arguments.items() if name != "faulty_from"}
        return Run(self.engine, program or self.program, None, self.launch, **{**kept, **arguments})


def cases(*runs):
    return pytest.mark.parametrize("run", runs, ids=[run.id for run in runs])


def cases_with_twins(*runs):
    pairs = [run if isinstance(run, tuple) else (run, run.twin()) for run in runs]
    return pytest.mark.parametrize(("run", "twin"), pairs, ids=[run.id for run, _ in pairs])


def launch(name, folder):
    if FOLDERS[name] and not (FOLDERS[name][0] / "deepspeed").is_dir():
        pytest.skip(f"DeepSpeed is not installed in {FOLDERS[name][0]}")
    for module in FRAMEWORKS.get(name, ()):
        if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
            pytest.skip(f"{module} is not installed")
    # ZeRO-3 replaces torch's `linear` for good, so it goes last.
    runs = sorted(LAUNCHES[name].values(), key=lambda run: run.engine.startswith("zero3"))
    (folder / "runs.json").write_text(f"[{','.join(run.text for run in runs)}]", encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([*map(str, FOLDERS[name]), os.environ.get("PYTHONPATH", "")]))
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        status, output = two_ranks([HERE / "sharded_worker.py", "runs.json"], folder)
    assert status == 0, output[-8000:]
    ranks = [(folder / f"results.rank{rank}.jsonl").read_text(encoding="utf-8").splitlines() for rank in (0, 1)]
    return {run.text: list(map(json.loads, lines)) for run, *lines in zip(runs, *ranks)}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Gives what a run did on each rank. Each launch is made once, even if it fails."""
    launched = {}

    def results_of(run):
        if run.launch not in launched:
            try:
                launched[run.launch] = launch(run.launch, tmp_path_factory.mktemp(run.launch))
            except (AssertionError, pytest.skip.Exception) as error:
                launched[run.launch] = error
        if isinstance(launched[run.launch], BaseException):
            raise launched[run.launch]
        found = launched[run.launch][run.text]
        for result in found:
            assert result["error"] is None, result["error"]
        return found

    return results_of


def verdicts(result):
    return [(finding["rule"], finding["outcome"]) for finding in result["report"]["findings"]]


def place_of(site):
    return Path(site["file"]), site["line"]


def marked(file, marker):
    return file, line_of(file, marker)


def assert_same_weights(results, run, twin):
    for result, expected in zip(results(run), results(twin)):
        assert expected["weights"]
        assert result["weights"] == expected["weights"]


MAIN = ["fsdp1", "fsdp1-orig", "fsdp2", "zero0", "zero1", "zero2", "zero3"]
IN_BF16 = [f"{engine}-bf16" for engine in MAIN]
OPTIONS = ["fsdp1-gradop", "fsdp1-orig-noshard", "fsdp1-hybrid", "fsdp2-keep", "zero1-bf16-master", "zero2-offload"]
THROUGH_ADAPTERS = [
    *(("with_accelerate", engine, None) for engine in ("fsdp1", "zero0", "zero2", "zero3-bf16")),
    *(("with_transformers", engine, None) for engine in ("zero1", "zero3")),
    ("with_lightning", "fsdp1-orig", None),
    *(("with_mmengine", engine, "old-deepspeed") for engine in ("fsdp1", "zero2-bf16", "zero3")),
]


@cases_with_twins(
    *(Run(engine, "supervised", accumulation=2) for engine in [*MAIN, *IN_BF16, "fsdp1-noshard", "fsdp2-keep"]),
    *(Run(engine, "gan", recompute="nonreentrant") for engine in ("fsdp1-orig", "fsdp2", "zero1", "zero3")),
    *(Run(engine, "busy") for engine in ("fsdp1-orig", "zero2")),
    *(Run(engine, "one_optimizer") for engine in ("fsdp1", "fsdp2")),
    Run("fsdp1-orig-whole", "one_flat_parameter"),
    Run("fsdp1-orig-whole", "frozen_tower"),
    Run("fsdp2", "steps_in_backward"),
    Run("dtensor", "tensor_parallel"),
    *(Run(engine, program, launch=launch) for program, engine, launch in THROUGH_ADAPTERS),
)
def test_a_correct_run_is_untouched(results, run, twin):
    assert_same_weights(results, run, twin)
    for result in results(run):
        assert verdicts(result) == []


@cases_with_twins(
    *(Run(engine, "supervised", faulty_from=0, accumulation=2) for engine in IN_BF16),
    *(Run(engine, "supervised", faulty_from=LATE, accumulation=2) for engine in [*MAIN, *OPTIONS]),
    *(Run(engine, "gan", faulty_from=0, recompute="nonreentrant") for engine in ("fsdp1-orig", "fsdp2-keep", "zero3")),
    *(Run(engine, "gan", faulty_from=0, recompute="reentrant") for engine in ("fsdp1-bf16", "fsdp2", "zero2")),
    *(Run(engine, "supervised", faulty_from=0, recompute="deepspeed") for engine in ("zero2", "zero3")),
    *(Run(engine, "busy", faulty_from=0) for engine in ("fsdp1", "fsdp2", "zero3")),
    *(Run(engine, "frozen_critic", faulty_from=0) for engine in ("fsdp1", "fsdp2", "zero3")),
    Run("fsdp2", "steps_in_backward", faulty_from=0),
    *(Run(engine, "supervised", {"always_on": False}, faulty_from=0) for engine in ("fsdp1", "zero3")),
    *(Run(engine, program, launch=launch, faulty_from=0) for program, engine, launch in THROUGH_ADAPTERS),
)
def test_an_overwritten_activation_is_named_and_repaired(results, run, twin):
    assert_same_weights(results, run, twin)
    for result in results(run):
        assert verdicts(result) == [(MUTATED, "repaired")]
        (finding,) = result["report"]["findings"]
        assert place_of(finding["culprit"]) == marked(PROGRAMS, "# overwrites")
        for victim in finding["victims"]:
            assert place_of(victim) == marked(PROGRAMS, "gated = self.gate(skip)")
            assert victim["module"].endswith("gate.2")
            assert "_fsdp" not in victim["module"]
        sites = [finding["culprit"], *finding["victims"], *filter(None, [finding["backward"]])]
        assert {Path(frame["file"]).parent for site in sites for frame in site["stack"]} == {HERE}


@cases_with_twins(*(Run(engine, "language_model", launch="adapters", faulty_from=0) for engine in ("fsdp2", "zero3")))
def test_a_repair_beside_the_checkpoints_of_a_language_model(results, run, twin):
    assert_same_weights(results, run, twin)
    assert [verdicts(result) for result in results(run)] == [[(MUTATED, "repaired")]] * 2


@cases(
    *(Run(engine, "gan", early_from=0) for engine in ("fsdp1", "fsdp1-orig", "fsdp2", "zero1", "zero2", "zero3")),
    *(Run(engine, "gan", early_from=LATE) for engine in ("fsdp1-noshard", "fsdp2-keep", "zero2-bf16", "zero3-bf16")),
    *(Run(engine, "early_step") for engine in ("fsdp1-gradop", "fsdp2-bf16", "zero0-bf16", "zero1-bf16-master")),
    *(Run(engine, "early_step", early_from=LATE) for engine in ("fsdp1-orig-noshard", "fsdp2", "zero2-offload")),
    Run("fsdp2", "gan", {"always_on": False}, early_from=1, faulty_from=0),
    *(Run("fsdp2", "early_step_of_hidden_weights", way=way) for way in ("ctx", "nonreentrant", "autocast")),
    *(Run("zero2", "early_step_of_hidden_weights", way=way) for way in ("ctx", "deepspeed")),
    *(Run("zero3", "early_step_of_hidden_weights", way=way) for way in ("reentrant", "autocast")),
    Run("zero3", "early_step", launch="old-deepspeed", early_from=LATE),
)
def test_an_early_step_is_named_and_stopped(results, run):
    for result in results(run):
        assert result["stopped"]
        assert {outcome for _, outcome in verdicts(result)} == {"stopped"}
        (finding,) = [finding for finding in result["report"]["findings"] if finding["rule"] == EARLY]
        is_deepspeed = run.engine.startswith("zero")
        assert place_of(finding["culprit"]) == marked(ENGINES, "# DeepSpeed steps" if is_deepspeed else "# FSDP steps")
        owner = "critic" if run.program == "gan" else "engine"
        assert finding["optimizers"] == {"stepped": f"{owner}.model" if is_deepspeed else f"{owner}.optimizer"}
        assert [entry["role"] for entry in finding["timeline"] if entry["role"]][-2:] == ["overwritten", "needed"]


@pytest.mark.parametrize(
    ("run", "marker", "name"),
    [
        (Run("zero2", "with_accelerate", is_early=True), "# DeepSpeed steps under Accelerate", "AdamW(Net)"),
        (Run("fsdp1", "with_accelerate", is_early=True), "# FSDP steps under Accelerate", "AdamW"),
        (Run("fsdp2", "with_lightning", is_early=True), "# Lightning steps", "AdamW(Module)"),
    ],
    ids=lambda value: getattr(value, "id", ""),
)
def test_an_early_step_through_an_adapter(results, run, marker, name):
    for result in results(run):
        assert (result["stopped"], verdicts(result)) == (True, [(EARLY, "stopped")])
        (finding,) = result["report"]["findings"]
        assert (place_of(finding["culprit"]), finding["optimizers"]) == (marked(ADAPTERS, marker), {"stepped": name})


EARLY_AT_STAGE_0 = Run("zero0", "gan", early_from=0)
CLIPPED_AT_STAGE_2 = Run("zero2", "clipped")


@cases_with_twins(
    (EARLY_AT_STAGE_0, EARLY_AT_STAGE_0.twin("gan_with_gradients_first")),
    (CLIPPED_AT_STAGE_2, CLIPPED_AT_STAGE_2.twin(is_early=False)),
)
def test_weights_that_the_engine_does_not_hide_are_repaired(results, run, twin):
    for result in results(run):
        assert verdicts(result) == [(EARLY if run is EARLY_AT_STAGE_0 else MUTATED, "repaired")]
    assert_same_weights(results, run, twin)


@cases(Run("fsdp1-orig-whole", "one_flat_parameter", waiting=0))
def test_an_early_step_of_part_of_a_flat_parameter(results, run):
    assert [verdicts(result) for result in results(run)] == [[(EARLY, "stopped")]] * 2


@cases(Run("zero0", "early_step"))
def test_a_stale_graph_is_stopped_at_stage_0(results, run):
    assert [verdicts(result) for result in results(run)] == [[("stale-graph", "stopped")]] * 2


@cases(*(Run(engine, "gan", faulty_from=LATE, recompute="reentrant") for engine in ("fsdp1-bf16", "fsdp2", "zero2")))
def test_a_late_overwrite_beside_a_recomputation_that_was_not_compared_is_named_and_stopped(results, run):
    for result in results(run):
        assert (result["stopped"], verdicts(result)) == (True, [(MUTATED, "stopped")])
        (finding,) = result["report"]["findings"]
        assert place_of(finding["culprit"]) == marked(PROGRAMS, "# overwrites")
        assert "was not compared in this iteration" in finding["message"]


SHARD_WRITES = {
    "clipped": "# clips",
    "clipped_while_gathered": "# gathers to clip",
    "clipped_before_recomputation": "# limits the gate",
    "frozen_critic": "# decays",
}


@cases(
    *(Run(engine, "clipped", faulty_from=0) for engine in ("fsdp1", "fsdp1-orig", "fsdp2", "zero3")),
    *(Run(engine, "clipped_while_gathered") for engine in ("fsdp1", "zero3")),
    *(Run(engine, "frozen_critic", faulty_from=0, early_from=0) for engine in ("fsdp1", "fsdp2")),
    Run("fsdp2", "clipped_before_recomputation"),
    Run("zero3", "frozen_critic", faulty_from=LATE, early_from=LATE),
)
def test_a_repair_beside_a_write_to_the_shards_is_stopped(results, run):
    for result in results(run):
        rules = [MUTATED, "recomputation-differs"] if run.program == "clipped_before_recomputation" else [MUTATED]
        assert (result["stopped"], set(verdicts(result))) == (True, {(rule, "stopped") for rule in rules})
        line = line_of(PROGRAMS, SHARD_WRITES[run.program])
        assert f"{PROGRAMS}:{line} wrote to the shards" in result["report"]["findings"][0]["message"]


@cases(*(Run("fsdp2", "steps_in_backward", early_from=start) for start in (0, LATE)))
def test_a_step_inside_an_earlier_backward_is_named_and_stopped(results, run):
    for result in results(run):
        assert (result["stopped"], verdicts(result)) == (True, [(EARLY, "stopped")])
        assert place_of(result["report"]["findings"][0]["culprit"]) == marked(PROGRAMS, "# steps in the backward")


@cases_with_twins(*(Run("dtensor", "tensor_parallel", faulty_from=start) for start in (0, LATE)))
def test_a_write_to_the_local_part_of_a_saved_dtensor(results, run, twin):
    assert_same_weights(results, run, twin)
    for result in results(run):
        assert verdicts(result) == [(MUTATED, "repaired")]
        assert place_of(result["report"]["findings"][0]["culprit"]) == marked(PROGRAMS, "# adds the residual")


def test_a_write_that_no_python_code_calls():
    """So a device's thread calls a hook such as `total.add_`. The wrappers ask whether the caller is an engine."""
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    with Checker():
        loss, alias = weight.exp().sum(), total[:]
        _thread.start_new_thread(total.add_, (1,))
        deadline = time.monotonic() + 10
        while not alias.all() and time.monotonic() < deadline:
            time.sleep(0.01)
        loss.backward()
    assert alias.all()


@cases_with_twins(*(Run(engine, "clipped") for engine in ("fsdp2", "zero3")))
def test_a_write_to_the_shards_alone_trains_as_in_stock(results, run, twin):
    assert_same_weights(results, run, twin)


@cases(*(Run(engine, "supervised", accumulation=2) for engine in MAIN))
def test_what_is_unseen_is_a_blind_spot(results, run):
    for result in results(run):
        spots = " ".join(result["report"]["blind_spots"])
        assert ("sharded weights" in spots) == run.engine.startswith(("fsdp", "zero3"))
        assert ("keeps gradients outside `.grad`" in spots) == (run.engine not in ("fsdp2", "zero0"))


@cases(Run("fsdp1-orig", "out_of_sight"))
def test_weights_that_cannot_be_found_are_a_blind_spot(results, run):
    for result in results(run):
        assert any("could not be found" in spot for spot in result["report"]["blind_spots"])


@cases(*(Run(engine, "gan", {"check_iters": "all"}) for engine in ("zero2", "zero3")))
def test_deepspeeds_steps_of_each_group_count_as_one(results, run):
    for result in results(run):
        checked = result["report"]["checked"]
        assert (checked["iterations"], checked["steps"], verdicts(result)) == (ITERATIONS, 2 * ITERATIONS, [])


@cases(Run("fsdp2", "forgets_to_clear", {"check_iters": 3}))
def test_the_ordering_rules_run_under_fsdp2(results, run):
    assert [verdicts(result) for result in results(run)] == [[("missing-zero-grad", "flagged")]] * 2
