"""Diffs and writes."""

import os
import shutil
import subprocess

import pytest

from gradsafe_plugins.fix.files import WriteError, diff_root, files_changed_by, unified_diff, write_all


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("name", ["a.py", "my models/é 1.py", 'q"uote\t.py'])
@pytest.mark.parametrize(
    "before", [b"a\nx\nb\n", b"a\r\nx\r\n", b"a\rx\r", b"\xef\xbb\xbfx\n", b"# \xe9\x0c\x85\nx", b"x\nlast"]
)
def test_git_applies_the_diff_in_a_subfolder_of_a_repository(tmp_path, name, before):
    subprocess.run(["git", "init", "-q", str(tmp_path)], check=True)
    root = tmp_path / "sub"
    path = root / name
    path.parent.mkdir(parents=True)
    path.write_bytes(before)
    after = before.replace(b"x", b"y")
    diff = unified_diff({str(path): (before, after)}, str(root))
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=diff, cwd=root, check=True)
    assert path.read_bytes() == after


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("a/", "").replace("b/", "").encode(),
        lambda text: text.encode() + b"\n\n",
        lambda text: text.encode().rstrip(),
    ],
)
@pytest.mark.parametrize("on_disk", [b"a\nx\n", b"a\r\nx\r\n", b"a\ny\n"])
def test_a_diff_is_read_however_it_was_saved(tmp_path, monkeypatch, save, on_disk):
    monkeypatch.chdir(tmp_path)
    path = tmp_path.resolve() / "é.py"
    path.write_bytes(on_disk)
    diff = save("--- a/é.py\n+++ b/é.py\n@@ -1,2 +1,2 @@\n a\n-x\n+y\n")
    assert files_changed_by(diff) == {str(path): (b"a\nx\n", b"a\ny\n")}
    assert path.read_bytes() == on_disk


def test_the_diff_never_climbs_out_of_its_root(tmp_path, monkeypatch):
    here = tmp_path.resolve() / "run"
    here.mkdir()
    monkeypatch.chdir(here)
    assert diff_root([str(here / "models" / "a.py")]) == str(here)
    assert diff_root([str(here / "a.py"), str(here.parent / "running" / "b.py")]) == str(here.parent)


@pytest.fixture
def files(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    return {str(tmp_path / name): (b"old", b"new") for name in "ab"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_mode_bits_are_kept_and_nothing_is_left_behind(tmp_path, files):
    (tmp_path / "a").chmod(0o751)
    write_all(files)
    assert contents(tmp_path) == {"a": b"new", "b": b"new"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o751


def test_a_file_that_changed_stops_every_write(tmp_path, files):
    (tmp_path / "b").write_bytes(b"mine")
    with pytest.raises(WriteError, match="b changed while"):
        write_all(files)
    assert contents(tmp_path) == {"a": b"old", "b": b"mine"}


def test_a_read_only_file_stops_every_write(tmp_path, files):
    (tmp_path / "b").chmod(0o444)
    with pytest.raises(WriteError, match="b is read-only"):
        write_all(files)
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}


def test_an_installed_file_stops_every_write(tmp_path, files):
    installed = tmp_path / "site-packages" / "c"
    installed.parent.mkdir()
    installed.write_bytes(b"old")
    with pytest.raises(WriteError, match="installed package"):
        write_all({**files, str(installed): (b"old", b"new")})
    assert {*contents(tmp_path).values(), installed.read_bytes()} == {b"old"}


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(5, "I/O error"), WriteError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_at_the_second_file_undoes_the_first(tmp_path, files, monkeypatch, error, raised):
    replace = os.replace

    def fail_at_b(source, target):
        if target.endswith("b"):
            assert (tmp_path / "a").read_bytes() == b"new"
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_at_b)
    with pytest.raises(raised):
        write_all(files)
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}
