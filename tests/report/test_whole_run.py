"""The whole run's length in the report, and a file that is current while the run goes on."""

import errno
import json
import logging
import os
import threading
from pathlib import Path

import pytest

from gradsafe_plugins.report.html import render_html
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.model import Checked, Report
from gradsafe_plugins.report.redaction import redacted
from gradsafe_plugins.report.storage import ReportFile, read_report
from gradsafe_plugins.report.text import render_finding, summary_line
from gradsafe_plugins.session.plan import Phase, Plan
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.settings import Settings

WATCHING, CHECKED, UNCHECKED = Plan(Phase.WATCHING), Plan(Phase.IDLE, hooks=True), Plan(Phase.IDLE)
IN_BACKGROUND = ReportFile.write_in_background


def run(reporter, plan, iterations):
    for iteration in iterations:
        reporter.counts.count_iteration(iteration, plan)
        if plan is WATCHING:
            reporter.counts.count_backward(iteration, 0)
        reporter.keep_current()


def lengths(report):
    checked = report.checked
    return checked.total_iterations, checked.iterations, checked.tripwire_iterations, checked.unchecked_iterations


@pytest.fixture
def file(tmp_path):
    return tmp_path / "r.json"


@pytest.fixture
def reporter(file, caplog, clock):
    caplog.set_level(logging.INFO, "gradsafe")
    reporter = Reporter(Settings())
    reporter.output.add_path(file)
    reporter.begin()
    yield reporter
    reporter.finish(None)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("gradsafe_plugins.report.storage.monotonic", lambda: now[0])
    start = ReportFile.write_in_background
    monkeypatch.setattr(ReportFile, "write_in_background", lambda file, report: (start(file, report), file.wait()))
    return now


@pytest.mark.parametrize(
    ("plan", "ending"),
    [
        (CHECKED, "5 iterations (2 by comparing values, 3 only for writes through PyTorch); clean"),
        (Plan(Phase.IDLE, hooks=True, checksums=True), "5 iterations (by comparing values); clean"),
        (UNCHECKED, "2 of 5 iterations (by comparing values); no findings; 1 blind"),
    ],
)
def test_the_last_line_gives_the_whole_run(plan, ending, reporter, caplog):
    run(reporter, WATCHING, [0, 1])
    reporter.tell_summary()
    run(reporter, plan, [900, 900, 5000, 0])
    reporter.finish(None)
    early, last = caplog.messages
    assert early.endswith("; no findings so far; lighter checks go on")
    assert last.startswith(f"gradsafe: checked saved tensors in {ending}")


@pytest.mark.parametrize("plan", [CHECKED, UNCHECKED])
def test_an_iteration_in_which_the_window_reopens_or_closes_counts_once(plan, reporter):
    for each in (plan, WATCHING, WATCHING, plan):
        run(reporter, each, [7])
    assert (lengths(reporter.report), reporter.report.blind_spots) == ((1, 1, 0, 0), [])


def test_unchecked_iterations_do_not_hide_a_crash(reporter, caplog):
    run(reporter, WATCHING, [0])
    run(reporter, UNCHECKED, [1])
    reporter.finish(KeyError())
    assert "2 blind spots (the run ended early, with KeyError" in caplog.messages[-1]


def test_a_resumed_run_adds_to_its_length(reporter, file):
    run(reporter, CHECKED, [0])
    reporter.finish(None)
    reporter.begin()
    run(reporter, WATCHING, [0])
    assert (lengths(read_report(file)), read_report(file).ended) == ((2, 1, 1, 0), False)


def test_an_older_report_is_given_no_length():
    old = read_report(Path(__file__).with_name("schema-1.json"))
    killed, ended = (Report(checked=Checked(2, 2, 2, 2, n, n - 2, 0), ended=n > 5) for n in (5, 9))
    for report in (old, merge({"a": old, "b": ended}).report):
        assert (report.checked.total_iterations, report.ended) == (None, None)
        assert ": checked " in summary_line(report) and "not ended" not in summary_line(report)
        assert "by comparing" not in summary_line(report)
    both = merge({"a": killed, "b": ended})
    assert lengths(both.report) == (9, 2, 7, 0)
    assert "had not ended" in render_html(both) and "clean" not in summary_line(both.report)


def test_the_ranks_samples_are_not_added_up():
    ranks = {str(rank): Report(checked=Checked(20, 20, 20, 9, 500, 480, 0, 2), rank=rank) for rank in range(2)}
    assert "in 500 iterations (22 by comparing values, 478 only" in summary_line(merge(ranks).report)


def test_a_repair_without_a_victim_says_so(mutation):
    mutation.victims = []
    for shown in (render_finding(mutation), render_html(merge({"a": Report([mutation])}))):
        assert "a line that gradsafe could not identify" in shown and "models/head.py:116" in shown


def test_counts_are_written_once_a_second_and_news_at_once(clock, reporter, file, mutation):
    other = file.with_name("other.json")
    reporter.output.add_path(other)
    reporter.report.findings.append(mutation)
    run(reporter, WATCHING, [0])
    mutation.count = 10**12
    run(reporter, CHECKED, range(1, 120))
    assert read_report(file).checked.total_iterations == 1
    clock[0] += 1
    reporter.keep_current()
    assert read_report(file) == read_report(other) == redacted(reporter.report)
    reporter.note_blind_spot("another")
    reporter.keep_current()
    assert read_report(file) == read_report(other) == redacted(reporter.report)


def test_the_training_thread_writes_only_news_and_waits_for_no_counts(reporter, file, clock, monkeypatch):
    run(reporter, WATCHING, [0])
    writers, may_finish = [], threading.Event()
    monkeypatch.setattr(ReportFile, "write_in_background", IN_BACKGROUND)
    monkeypatch.setattr(os, "fsync", lambda _: (writers.append(threading.get_ident()), may_finish.wait(60)))
    for clock[0] in range(1, 200):
        run(reporter, CHECKED, [clock[0]])
    assert read_report(file).checked.total_iterations == 1
    may_finish.set()
    reporter.note_blind_spot("news")
    reporter.keep_current()
    assert [writer == threading.get_ident() for writer in writers] == [False, True]
    assert read_report(file) == redacted(reporter.report)


def test_a_file_is_left_alone_while_nothing_changes(clock, reporter, file):
    run(reporter, WATCHING, [0])
    file.write_text("untouched")
    clock[0] += 60
    reporter.keep_current()
    assert file.read_text() == "untouched"


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)], ids=["deleted", "cut"])
def test_a_damaged_file_is_written_anew(damage, clock, reporter, file):
    run(reporter, WATCHING, [0])
    damage(file)
    clock[0] += 1
    run(reporter, WATCHING, [1])
    assert read_report(file) == redacted(reporter.report)


def test_a_rank_that_is_learnt_late_leaves_only_its_own_file(clock, reporter, file, monkeypatch):
    run(reporter, WATCHING, [0])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    clock[0] += 1
    run(reporter, CHECKED, [1])
    assert os.listdir(file.parent) == ["r.rank1.json"]
    assert read_report(file.with_name("r.rank1.json")) == redacted(reporter.report)


def test_a_full_disk_is_told_once_and_tried_again(clock, reporter, file, monkeypatch, caplog):
    attempts = []

    def full(descriptor):
        attempts.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for clock[0] in range(40):
            run(reporter, WATCHING, [clock[0]])
    assert (len(attempts), caplog.text.count("No space left")) == (2, 1)
    clock[0] = 60
    reporter.keep_current()
    assert read_report(file) == redacted(reporter.report)


def test_a_slow_disk_puts_updates_off_for_30_seconds_at_most(clock, reporter, file, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: clock.append(clock.pop() + 5))
    run(reporter, WATCHING, [0])
    clock[0] += 29
    run(reporter, WATCHING, [1, 2, 3])
    assert read_report(file).checked.total_iterations == 1
    clock[0] += 1
    reporter.keep_current()
    assert read_report(file).checked.total_iterations == 4


def test_a_stream_gets_no_updates(reporter, capfd):
    reporter.output.add_path("/dev/stdout")
    run(reporter, WATCHING, range(3))
    reporter.finish(None)
    assert json.loads(capfd.readouterr().out) == redacted(reporter.report).to_dict()
