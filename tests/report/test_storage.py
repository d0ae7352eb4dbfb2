import json
import os
import re

import pytest

from gradsafe_plugins.report import parse
from gradsafe_plugins.report.storage import check_writable, read_report, write_report


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my réport.json"


def test_a_report_comes_back_as_it_was_written(report, report_full_of, path):
    for original in (report, report_full_of('模"\\\n\udcff')):
        write_report(original, path)
        assert read_report(path) == original
    assert os.listdir(path.parent) == [path.name]


def test_a_failed_write_keeps_the_old_report(report, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_report(report, path)
    assert path.read_text() == "old"
    assert os.listdir(path.parent) == [path.name]


def test_a_link_and_the_mode_are_kept(report, path):
    path.touch(0o600)
    link = path.with_name("link.json")
    link.symlink_to(path)
    write_report(report, link)
    assert link.is_symlink()
    assert (read_report(path), path.stat().st_mode & 0o777) == (report, 0o600)


def test_a_pipe_is_written_to_and_not_replaced(report, path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        check_writable(path)
        write_report(report, path)
        assert json.loads(pipe.read()) == report.to_dict()
    assert path.is_fifo()


def test_checking_a_path_changes_nothing(path):
    check_writable(path)
    assert os.listdir(path.parent) == []
    path.write_text("old")
    check_writable(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/r.json", "does not exist"),
        (".", "is a folder"),
        ("new/", "is a folder"),
        ("file/r.json", "Not a directory"),
        ("x" * 300, "too long"),
        ("a\0b", "null character"),
    ],
)
def test_an_unwritable_path_names_the_cause(name, cause, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=cause):
        check_writable(f"{tmp_path}/{name}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_report_saved_again_on_windows_opens(encoding, report, path):
    path.write_bytes(json.dumps(report.to_dict(), indent="\t").replace("\n", "\r\n").encode(encoding))
    assert read_report(path) == report


def test_unknown_keys_are_skipped_and_optional_ones_may_be_missing(path):
    finding = {"rule": "new-rule", "severity": "error", "outcome": "stopped", "message": "m", "advice": "", "new": 1}
    path.write_text(json.dumps({"schema": 1, "findings": [finding], "new": {}}))
    (read,) = read_report(path).findings
    assert (read.rule, read.culprit, read.victims) == ("new-rule", None, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"schema": 1, "findings": [', "damaged or not JSON"),
        (b"PK\x03\x04\x80\xff", "not JSON text"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        (b"[1]", "not a gradsafe report"),
        (b'{"schema": 2, "findings": 0}', "schema 2, and this gradsafe reads up to 1; upgrade"),
        (b'{"schema": true}', "schema should be a positive whole number"),
        (b'{"schema": 1}', "findings is missing"),
        (b'{"schema": 1, "findings": [{}], "findings": []}', "'findings' appears twice"),
        (b'{"schema": 1, "findings": [{}]}', "findings[0].rule is missing"),
        (b'{"schema": 1, "findings": [{"rule": "", "severity": "ERROR"}]}', "severity should be one of error, warning"),
        (b'{"schema": 1, "findings": null}', "findings should be a list, not null"),
        (
            b'{"schema": 1, "findings": [], "checked": {"steps": "3"}}',
            'checked.steps should be a whole number, not "3"',
        ),
        (b'{"schema": 1, "findings": [], "checked": {"steps": -3}}', "checked.steps should be"),
        (b'{"schema": 1, "findings": [], "rank": 100000000000000000000}', "rank should be"),
    ],
)
def test_a_damaged_report_names_the_file_and_the_cause(content, cause, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{path.name}.*{re.escape(cause)}"):
        read_report(path)


def test_a_file_past_the_limit_is_refused(path):
    with path.open("wb") as file:
        file.truncate(parse.MAX_REPORT_MB * 2**20 + 1)
    with pytest.raises(ValueError, match="larger than 64 MB"):
        read_report(path)
