"""The shell's file commands give the same files under the layer as on the disk, which they leave alone."""

import shutil
import subprocess
import sys
import textwrap

import pytest
from disk import files_in

SHOW = """
    for folder, folders, files in sorted(os.walk(".")):
        for path in sorted(Path(folder, name) for name in folders + files):
            print(path, os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text())
    """
LINES = {
    "tidying": "rm -rf logs/* missing; rm -r run/ && mkdir -p run/a logs; rmdir logs; rm 'my best'; touch new",
    "keeping the best": "cp last.pt 'my best' && cp -f last.pt logs/ && mv last.pt previous.pt && mv logs run",
    "a copy of the code": "cp -r logs run; cp -a logs/. run; cp --recursive run new; cp *.pt latest logs",
    "links": "ln -sfn logs latest; ln -s ../last.pt run; ln -sr last.pt logs/link; ln last.pt hard; cp -r latest copy",
    "a new folder": "mkdir -m 755 new && cd new && touch a.pt && cp ../last.pt . && mv *.pt ../logs",
    "errors": "rm logs; echo $?; mkdir run; echo $?; cp missing a; echo $?; cd missing || echo stays; rm -rf .",
}


@pytest.fixture
def compare(tmp_path, tmp_path_factory, under_layer):
    for name in "last.pt", "my best", "logs/a", "run/b":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to("last.pt")
    twin = shutil.copytree(tmp_path, tmp_path_factory.mktemp("disk") / "twin", symlinks=True)

    def run(code):
        program = "\n".join(map(textwrap.dedent, ["import os, subprocess\nfrom pathlib import Path", code, SHOW]))
        before = files_in(tmp_path)
        shown = under_layer(program)
        assert files_in(tmp_path) == before
        assert shown == subprocess.check_output([sys.executable, "-c", program], cwd=twin, text=True)

    return run


@pytest.mark.parametrize("name", LINES)
def test_line(name, compare):
    compare(f"os.system({LINES[name]!r})")


def test_each_way_to_start_a_command(compare):
    compare("""
        Path("last.pt").write_text("newer")
        print(subprocess.run(["cp", Path("last.pt"), "my best"], check=True).args)
        subprocess.check_call(["/bin/rm", "a"], cwd="logs", env={})
        subprocess.check_call("mv run/b logs", shell=True)
        subprocess.check_call(["sh", "-c", 'rm -r "$0"', "run"])
        print(os.popen("rm latest && echo done").read())
        """)


def test_a_folder_can_be_copied_into_itself(under_layer, tmp_path):
    (tmp_path / "train.py").touch()
    program = "import os\nos.system('mkdir run; cp -r . run/code')\nprint(sorted(os.listdir('run/code')))"
    assert under_layer(program) == "['run', 'train.py']\n"


def test_an_unknown_option_is_refused(under_layer, tmp_path):
    (tmp_path / "kept").touch()
    printed = under_layer("import os\nos.system('rm --one-file-system kept 2>&1 || echo failed')")
    assert "not run under gradsafe fix" in printed and "failed" in printed
    assert (tmp_path / "kept").exists()


def test_git_finds_its_repository_from_a_new_folder(under_layer, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    program = """
        import os, subprocess
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        subprocess.check_call(["git", "rev-parse", "--show-toplevel"])
        """
    assert under_layer(program) == f"{tmp_path.resolve()}\n"
