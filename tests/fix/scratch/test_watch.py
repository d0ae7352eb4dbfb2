import shutil

from gradsafe_plugins.fix.scratch import watch


def test_each_kind_of_change_is_named_once(tmp_path):
    for name in "a/kept", "a/grown", "b/c/gone", "venv/pyvenv.cfg":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")
    watching = watch.Watch([tmp_path, tmp_path / "a"])
    assert watching.changes([]) == {}
    (tmp_path / "a/grown").write_text("longer")
    (tmp_path / "new/below").mkdir(parents=True)
    (tmp_path / "a/__pycache__").mkdir()
    shutil.rmtree(tmp_path / "b")
    expected = {"a/grown": "changed", "b": "deleted", "new": "created"}
    assert watching.changes([]) == {str(tmp_path / name): change for name, change in expected.items()}
    assert watching.is_complete


def test_links_are_followed_out_of_the_project(tmp_path):
    for name in "project/.git/index", "disk/run/last.pt", "best.pt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in {"runs": "../disk", "best": "../best.pt", "loop": "loop", "here": "."}.items():
        (tmp_path / "project" / name).symlink_to(target)
    watching = watch.Watch([tmp_path / "project"])
    (tmp_path / "disk/run/last.pt").unlink()
    for name in "best.pt", "project/.git/index":
        (tmp_path / name).write_text("new")
    expected = {"best.pt": "changed", "disk/run/last.pt": "deleted"}
    assert watching.changes([]) == {str(tmp_path / name): change for name, change in expected.items()}


def test_a_crowded_folder_is_admitted_to_and_does_not_hide_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "MAX_FILES_IN_FOLDER", 5)
    monkeypatch.setattr(watch, "MAX_FILES", 20)
    for name in [*(f"data/{index}" for index in range(30)), "out/run/last.pt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    watching = watch.Watch([tmp_path])
    (tmp_path / "out/run/last.pt").write_text("new")
    assert watching.changes([]) == {str(tmp_path / "out/run/last.pt"): "changed"}
    assert not watching.is_complete
