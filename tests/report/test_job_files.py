"""Which files on a shared folder belong to one job, and which are kept when a job starts again."""

import os
from pathlib import Path

import pytest

from gradsafe_plugins.cli import main
from gradsafe_plugins.report import job_files
from gradsafe_plugins.report.job_files import keep_earlier_attempt, name_beside_others, read_job
from gradsafe_plugins.report.model import Checked, Report
from gradsafe_plugins.report.storage import write_report


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")


def store(name, job, rank, seconds, *findings, is_restart=False, ended=True, size=2, slurm_job=None):
    """Write a file as a process would, whose job ran during these seconds."""
    report = Report(list(findings), [], Checked(1, 1), rank, ended, None if rank is None else size, job)
    report.began, report.written = (1000 * second for second in seconds)
    report.slurm_job = slurm_job
    keep_earlier_attempt(Path(name), report, is_restart)
    write_report(report, name_beside_others(Path(name), report))


def gate():
    return main(["report", "r.json", "--fail-on", "error"])


def test_a_machines_note_does_not_hide_another_machines_finding(mutation):
    store("r.rank0.json", "a", 0, (1, 8))
    store("r.rank1.json", "b", 1, (2, 8), mutation)
    store("r.json", "a", None, (1, 9))
    assert len(read_job("r.json")) == 3 and gate() == 1


def test_a_new_run_replaces_an_earlier_one(mutation):
    for rank in range(3):
        store(f"r.rank{rank}.json", f"old{rank}", rank, (1, 5), mutation, size=3)
    for rank in range(2):
        store(f"r.rank{rank}.json", f"new{rank}", rank, (6, 9))
    assert len(os.listdir()) == 3 and sorted(read_job("r.json")) == ["r.rank0.json", "r.rank1.json"] and gate() == 0


def test_ranks_that_change_machines_at_a_restart_lose_nothing(mutation):
    store("r.rank0.json", "a", 0, (1, 5))
    store("r.rank1.json", "b", 1, (2, 5), mutation)
    store("r.rank0.json", "b", 0, (2, 9))
    store("r.rank1.json", "a", 1, (1, 9))
    assert len(read_job("r.json")) == 4 and gate() == 1


@pytest.mark.parametrize("has_survivor", [True, False])
def test_a_killed_machines_finding_is_kept_and_counts_while_its_job_lives_on(has_survivor, mutation):
    store("r.rank1.json", "lost", 1, (2, 5), mutation, ended=False)
    store("r.rank1.json", "spare", 1, (7, 9))
    store("r.rank0.json", "a", 0, (1 if has_survivor else 6, 9))
    assert os.path.exists("r.rank1.attempt1.json") and gate() == has_survivor


@pytest.mark.parametrize("job", ["job", None])
@pytest.mark.parametrize("rank", [0, None])
def test_a_requeue_keeps_each_attempt_until_a_new_run_begins(job, rank, mutation):
    name = "r.json" if rank is None else "r.rank0.json"
    for attempt in range(3):
        times = 10 * attempt + 1, 10 * attempt + 5
        store(name, job and f"{job}{attempt}", rank, times, *[mutation][attempt:], is_restart=attempt > 0, size=1)
    assert len(read_job("r.json")) == 3 and gate() == 1
    store(name, job, rank, (50, 55), size=1)
    assert list(read_job("r.json")) == [name] and gate() == 0


def test_a_requeue_adopts_no_other_jobs_file(mutation):
    store("r.json", "a", None, (1, 5), mutation, slurm_job="100")
    store("r.json", "b", None, (7, 9), slurm_job="200", is_restart=True)
    assert gate() == 0


def test_stages_with_no_rank_on_two_machines_both_keep_their_report(mutation):
    store("r.json", "a", None, (1, 3), mutation)
    store("r.json", "b", None, (2, 4))
    assert len(read_job("r.json")) == 2 and gate() == 1


def test_checkers_with_no_job_go_by_their_times_too(mutation):
    store("r.json", None, None, (1, 2))
    for rank in range(3):
        store(f"r.rank{rank}.json", None, rank, (3, 4), *[mutation] * (rank == 2), size=3)
    assert len(read_job("r.json")) == 3 and gate() == 1
    store("r.rank0.json", None, 0, (5, 6))
    assert list(read_job("r.json")) == ["r.rank0.json"]
    store("r.rank1.json", None, 1, (5, 6))
    assert gate() == 0


def test_a_missing_rank_fails_the_gate(capsys):
    store("r.rank0.json", "a", 0, (1, 5))
    assert gate() == 1
    assert capsys.readouterr().out.endswith("because no report from 1 of 2 ranks\n")


@pytest.mark.parametrize("names", [["r.json"], [f"r.rank{rank}.json" for rank in range(300)]], ids=["one", "all"])
def test_each_file_of_a_large_job_is_read_once(names, mutation, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for rank in range(300):
        store(f"r.rank{rank}.json", f"machine{rank // 8}", rank, (1, 5), mutation, size=300)
    reads, read = [], job_files.read_report
    monkeypatch.setattr(job_files, "read_report", lambda path: reads.append(path) or read(path))
    assert main(["report", *names]) == 0
    assert len(reads) == 300 and "rank 15 and 284 more\n" in capsys.readouterr().out
