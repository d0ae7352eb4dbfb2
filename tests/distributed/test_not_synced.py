"""The rules on DDP, on two real ranks. One launch trains every program, without and with gradsafe."""

import importlib.metadata

import forks
import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from distributed import not_synced_frameworks as frameworks
from distributed import not_synced_lookalikes  # noqa: F401
from distributed import not_synced_programs as plain
from distributed import reducer_programs as reducer
from distributed.ranks import HERE, per_rank, two_ranks
from support import TORCH

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.collectives import Collectives


def is_installed(package, since):
    try:
        return int(importlib.metadata.version(package).split(".")[0]) >= since
    except importlib.metadata.PackageNotFoundError:
        return False


CAUSES = {
    **{name: cause for name, (_, cause, torch2) in plain.PROGRAMS.items() if TORCH >= (2, 6) or not torch2},
    **{name: cause for name, (_, cause, needs) in frameworks.PROGRAMS.items() if is_installed(*needs)},
}
FAULTY = [name for name, cause in CAUSES.items() if cause]
CORRECT = [name for name, cause in CAUSES.items() if not cause]
FINDINGS = {
    **{name: expected for name, (_, *expected) in reducer.FAULTS.items()},
    **{
        f"{framework}-{kind.__name__}": expected
        for framework, (_, _, needs) in frameworks.USUAL.items()
        for kind, expected in reducer.IN_FRAMEWORKS.items()
        if is_installed(*needs)
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("not-synced")
    status, output = two_ranks([HERE / "not_synced_worker.py", *CAUSES, *FINDINGS], folder, forks.TRAINERS)
    assert status == 0, output
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return per_rank(folder, "results")


def ranks_differ(results, name):
    return results[0][name]["stock"]["weights"] != results[1][name]["stock"]["weights"]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_on_each_rank(folder, results, name):
    assert ranks_differ(results, name)
    for report in per_rank(folder, name):
        (finding,) = report["findings"]
        assert (finding["rule"], finding["severity"]) == ("gradient-not-synced", "warning")
        assert CAUSES[name] in finding["message"]
        assert finding["iteration"] <= 1
        _, is_marked, ways = finding["culprit"]["source"].partition("# guilty")
        assert is_marked, finding["culprit"]
        assert not ways or name.partition("-")[2] in ways


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_gets_no_finding(folder, results, name):
    assert not ranks_differ(results, name)
    for report in per_rank(folder, name):
        assert report["checked"]["steps"] >= 2
        assert report["findings"] == []


@pytest.mark.parametrize("name", CAUSES)
def test_no_number_changes_and_no_collective_is_added(results, name):
    for rank in results:
        assert rank[name]["checked"] == rank[name]["stock"]


@pytest.mark.parametrize("name", FINDINGS)
def test_a_fault_of_the_reducers_is_explained_and_the_run_ends_as_it_would(folder, results, name):
    rule, mark, words = FINDINGS[name]
    endings = [rank[name]["stock"] for rank in results]
    assert [rank[name]["checked"] for rank in results] == endings
    assert endings[0] != endings[1] if rule == reducer.NOT_SYNCED else endings[0][0] in ("RuntimeError", "SystemExit")
    for report, ending in zip(per_rank(folder, name), endings):
        assert [finding["rule"] for finding in report["findings"]] == [rule] * (ending is not None)
        for finding in report["findings"]:
            assert all(word in f"{finding['message']} {finding['advice']}" for word in words), finding["message"]
            if mark is None:
                assert finding["culprit"] is None
            elif mark:
                assert finding["culprit"]["source"].endswith(f"# guilty: {mark}")


def test_a_hint_names_the_line_when_the_window_closes(results):
    assert "opt steps on this rank's own gradient (see " in results[0]["console"]
    assert "warning[" not in results[0]["console"]


def test_strict_stops_a_mixed_step_at_once_and_what_may_be_local_sgd_at_exit(results):
    for rank in results:
        assert rank["strict"] == {"mixed": [1, "stopped"], "local": [4, "stopped"]}


def test_each_wrapper_stays_only_while_it_is_needed(results):
    """In the window; after it; after the weights were averaged; after the run."""
    made, reducer, group = "DistributedDataParallel", "Reducer", "ProcessGroup"
    stages = [[made, group, reducer], [made, group], [made, group], []]
    assert results[0]["wrappers"] == {"alone": [[made, group], *stages[1:]], "sound": stages, "local": stages}


@pytest.mark.skipif(TORCH < (2, 1), reason="needs process groups written in Python")
def test_a_group_written_in_python_is_wrapped_once_and_keeps_its_errors():
    class Group(torch.distributed.ProcessGroup):
        def allreduce(self, tensors):
            return "its own"

    seen, replacements, tensor = [], Replacements(), torch.ones(2)
    Collectives().listen(replacements, lambda collective: seen.append(collective.tensors()))
    try:
        assert Group(0, 2).allreduce([tensor]) == "its own"
        with pytest.raises(RuntimeError) as raised:
            Group(0, 2).broadcast([tensor], torch.distributed.BroadcastOptions())
    finally:
        replacements.restore()
    assert raised.type is not RecursionError
    assert seen == [[tensor], [tensor]]


def test_the_self_test_notices_a_forward_that_no_longer_prepares_the_reducer(monkeypatch):
    wrapper = torch.nn.parallel.DistributedDataParallel
    monkeypatch.setattr(wrapper, "_post_forward" if hasattr(wrapper, "_post_forward") else "forward", lambda: None)
    with pytest.raises(AttributeError, match="prepare_for_backward"):
        ddp.probe()
