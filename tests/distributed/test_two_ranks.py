"""DDP and FSDP2 on two real processes: through Checker, each adapter and `torchrun -m gradsafe_plugins run`."""

import importlib.metadata
import json

import forks
import pytest
import torch
from distributed.ranks import HERE, forked, free_port, per_rank, python, rules_per_rank, torchrun, two_ranks

from gradsafe_plugins.integrations.adapter import version_of

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

WORKER = HERE / "worker.py"
MUTATED = ["saved-tensor-mutated"]
HEADLINE = "error[saved-tensor-mutated]"
PACKAGES = {"lightning": "pytorch-lightning", "accelerate": "accelerate", "transformers": "transformers"}
SETUPS = [(driver, wrapper) for driver in ("checker", "lightning", "accelerate") for wrapper in ("ddp", "fsdp2")]


def skip_unless_available(driver, wrapper):
    if wrapper == "fsdp2" and version_of(torch) < (2, 6):
        pytest.skip("this torch has no FSDP2")
    if driver in PACKAGES:
        try:
            version = importlib.metadata.version(PACKAGES[driver])
        except importlib.metadata.PackageNotFoundError:
            pytest.skip(f"{PACKAGES[driver]} is not installed")
        if (driver, wrapper) == ("lightning", "fsdp2") and version.startswith("1."):
            pytest.skip("Lightning 1 has no strategy for FSDP2")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of results for a driver and a wrapper; each pair is launched once."""
    folders = {}

    def launch(driver, wrapper):
        skip_unless_available(driver, wrapper)
        if (driver, wrapper) not in folders:
            scenarios = ["stock-healthy", "healthy", "all-ranks", "rank-1"]
            if driver == "checker":
                scenarios += ["stock-two-views", "two-views"] if wrapper == "ddp" else ["stock-gan", "gan"]
            folder = tmp_path_factory.mktemp(f"{driver}-{wrapper}")
            modules = () if driver == "checker" else forks.TRAINERS
            status, output = two_ranks([WORKER, driver, wrapper, *scenarios], folder, modules)
            assert status == 0, output
            folders[driver, wrapper] = folder
        return folders[driver, wrapper]

    return launch


@pytest.mark.parametrize(("driver", "wrapper"), [*SETUPS, ("transformers", "ddp")])
def test_ranks_stay_in_step_with_exact_weights_and_no_added_collective(trained, driver, wrapper):
    folder = trained(driver, wrapper)
    expected = per_rank(folder, "stock-healthy")
    assert expected[0]["weights"] == expected[1]["weights"]
    assert sum(expected[0]["collectives"]) > 0
    for scenario, found in [("healthy", [[], []]), ("all-ranks", [MUTATED, MUTATED]), ("rank-1", [[], MUTATED])]:
        assert per_rank(folder, scenario) == expected, scenario
        assert rules_per_rank(folder, f"report-{scenario}") == found, scenario
        for rank, report in enumerate(per_rank(folder, f"report-{scenario}")):
            assert (report["rank"], report["checked"]["iterations"] >= 3) == (rank, True)


def test_batchnorm_with_two_forwards_under_ddp(trained):
    folder = trained("checker", "ddp")
    assert per_rank(folder, "two-views") == per_rank(folder, "stock-two-views")
    for report in per_rank(folder, "report-two-views"):
        found = [(finding["outcome"], finding["culprit"]["source"].strip()) for finding in report["findings"]]
        if version_of(torch) < (1, 11):
            assert found == [("repaired", "second = model(batch.flip(1))  # broadcasts")]
        elif version_of(torch) >= (2, 14):
            assert found == []


def test_a_healthy_gan_under_fsdp2(trained):
    folder = trained("checker", "fsdp2")
    assert per_rank(folder, "gan") == per_rank(folder, "stock-gan")
    assert rules_per_rank(folder, "report-gan") == [[], []]


@pytest.mark.parametrize("driver", ["checker", "lightning", "accelerate"])
def test_sharded_weights_are_listed_as_a_blind_spot(trained, driver):
    # After an early step, backward gathers the new weights, and no version counter shows it.
    for report in per_rank(trained(driver, "fsdp2"), "report-healthy"):
        assert any("sharded weights" in blind_spot for blind_spot in report["blind_spots"])


def test_a_stop_on_one_rank_ends_the_job(tmp_path):
    status, output = two_ranks([WORKER, "checker", "ddp", "raise-on-rank-1"], tmp_path)
    assert status != 0
    assert "GradSafeError" in output
    report = json.loads((tmp_path / "report-raise-on-rank-1.rank1.json").read_text(encoding="utf-8"))
    assert [finding["outcome"] for finding in report["findings"]] == ["stopped"]


@pytest.mark.parametrize(
    ("wrapper", "scenario", "found"),
    [("ddp", "rank-1", [[], MUTATED]), ("fsdp2", "all-ranks", [MUTATED] * 2)],
)
def test_gradsafe_run_under_torchrun(trained, tmp_path, wrapper, scenario, found):
    expected = per_rank(trained("checker", wrapper), "stock-healthy")
    command = ["-m", "gradsafe_plugins", "run", "--check-iters", "3", "--report", "report.json"]
    status, output = torchrun([*command, WORKER, "unchecked", wrapper, scenario], tmp_path)
    assert status == 0, output
    assert per_rank(tmp_path, scenario) == expected
    assert rules_per_rank(tmp_path, "report") == found
    assert output.count(HEADLINE) == 1, output


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_ranks_that_lightning_starts(trained, tmp_path, strategy):
    expected = per_rank(trained("lightning", "ddp"), "stock-healthy")[0]
    if strategy == "ddp_fork" and version_of(importlib.import_module("pytorch_lightning")) < (1, 7):
        pytest.skip("Lightning has ddp_fork from 1.7")
    status, output = forked([HERE / "lightning_launch.py", strategy], tmp_path, forks.TRAINERS)
    assert status == 0, output
    parent = json.loads((tmp_path / "parent.json").read_text(encoding="utf-8"))
    assert per_rank(tmp_path, "weights") == [expected["weights"]] * 2
    assert [finding["rule"] for finding in parent["report"]["findings"]] == MUTATED
    assert parent["report"]["blind_spots"] == per_rank(tmp_path, "report")[0]["blind_spots"]
    assert rules_per_rank(tmp_path, "report") == [MUTATED, MUTATED]
    assert output.count(HEADLINE) == 1, output
    if strategy == "ddp_fork":  # the parent ends the rank that fails second
        assert any("reduction-unfinished" in path.read_text(encoding="utf-8") for path in tmp_path.glob("failed.*"))


def test_accelerate_launch_with_the_kits_config(tmp_path, request):
    skip_unless_available("accelerate", "ddp")
    root = request.config.rootpath
    launcher = ["-m", "accelerate.commands.launch", "--config_file", root / "accelerate" / "two_processes.yaml"]
    script = root / "examples" / "accelerate_projection.py"
    status, output = python([*launcher, "--main_process_port", free_port(), script], tmp_path)
    assert status == 0, output
    assert "trained on 25 batches" in output  # half of them
    assert output.count(HEADLINE) == 1, output
