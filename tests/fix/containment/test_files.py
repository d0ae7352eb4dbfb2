"""A contained program reads back what it wrote, and the disk stays as it was."""

import contextlib
import os
import shutil
import sqlite3
import textwrap

import pytest
from disk import files_in

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, NOTHING
from gradsafe_plugins.fix.containment.project_copy import LARGE_FILE_BYTES

every_way = pytest.mark.parametrize("way", [NAMESPACES, LANDLOCK, NOTHING])
in_a_copy = pytest.mark.parametrize("way", [LANDLOCK, NOTHING])

LARGE = bytes(LARGE_FILE_BYTES + 1)
IMPORTS = "import os, shutil, sqlite3, subprocess, sys, tempfile\nfrom pathlib import Path\n"

HOUSEKEEPING = """
    print(max(sorted(Path("runs").iterdir()), key=os.path.getmtime), max(Path("ckpt").iterdir(), key=os.path.getmtime))
    for line in [
        "rm -rf logs/* backup && mkdir -p logs/new",
        "echo new > ckpt/4.pt && sh rotate.sh && ./rotate.sh",
        "echo one > notes; echo two >> notes; echo three | tee 'my best'",
        "find runs -name a -delete; ls runs/1/* | xargs rm",
        "mv runs old && cp -a old runs && tar cf runs.tar runs && tar xf runs.tar -C logs && rm runs.tar",
        "ln -sfn ckpt/4.pt latest; ln notes hard; chmod 600 notes; touch -d 2001-01-01 notes",
    ]:
        subprocess.run(line, shell=True, check=True)
    with sqlite3.connect("runs.db") as database:
        database.execute("pragma journal_mode=wal")
        database.execute("insert into runs values (2)")
    print(database.execute("select * from runs").fetchall(), os.path.getmtime("notes"))
    database.close()
    os.remove("runs.db")
    os.truncate("rotate.sh", 2)
    os.chmod("rotate.sh", 0o400)
    shutil.move("ckpt", "previous")
    os.rename("logs/new", "renamed")
    with tempfile.TemporaryDirectory() as folder:
        shutil.move(shutil.copy("notes", folder), "saved")
    for path in sorted(Path().rglob("*")):
        print(path, oct(path.lstat().st_mode), os.readlink(path) if path.is_symlink() else "")
        print(path.is_file() and path.read_text())
    os.chmod("renamed", 0)
    """

# Each changes the file `path`, or the folder `folder` around it.
CHANGES = """
    import sqlite3
    def refusals(path):
        folder = os.path.dirname(os.path.realpath(path))
        changes = {
            "write": lambda: open(path, "w"),
            "append": lambda: open(path, "a"),
            "truncate": lambda: os.truncate(path, 0),
            "chmod": lambda: os.chmod(path, 0o600),
            "fchmod": lambda: os.fchmod(os.open(path, os.O_RDONLY), 0o600),
            "chown": lambda: os.chown(path, os.getuid(), os.getgid()),
            "utime": lambda: os.utime(path, (0, 0)),
            "xattr": lambda: os.setxattr(path, "user.mark", b""),
            "link": lambda: os.link(os.path.realpath(path), "hard"),
            "sqlite": lambda: sqlite3.connect(f"{folder}/new.db").execute("create table runs(x)"),
            "mkdir": lambda: os.mkdir(f"{folder}/new"),
            "rename": lambda: os.rename(folder, f"{folder}.old"),
            "remove": lambda: os.remove(os.path.realpath(path)),
            "shell": lambda: subprocess.run(["sh", "-c", 'chmod 0 "$0" || rm -rf "$0"', folder], check=True),
        }
        for name, change in changes.items():
            try:
                change()
            except (OSError, sqlite3.Error, subprocess.CalledProcessError):
                continue
            is_skipped = os.path.islink(path) and name in ("truncate", "chmod", "chown", "utime", "xattr")
            assert is_skipped, f"{name} of {path} was not refused"
    """


@every_way
def test_housekeeping_works_as_on_the_disk(machine):
    for name in "logs/a", "backup/a", "notes", "my best", "runs/1/b", "runs/2/a", "ckpt/1.pt", "ckpt/2.pt", "ckpt/3.pt":
        machine.write(name)
    for name in "runs/2", "ckpt/1.pt", "ckpt/3.pt":
        os.utime(machine.project / name, (0, 0))
    machine.write("rotate.sh", '#!/bin/sh\ncd ckpt && rm -- "$(ls | head -1)"').chmod(0o755)
    (machine.project / "latest").symlink_to("ckpt/3.pt")
    with contextlib.closing(sqlite3.connect(machine.project / "runs.db")) as database:
        database.executescript("create table runs(x); insert into runs values (1)")
    program = IMPORTS + textwrap.dedent(HOUSEKEEPING)
    with machine.unharmed():
        contained = machine.run(program)
    assert contained == machine.python("-c", program).stdout


def test_other_folders_can_be_read_but_not_changed(machine):
    data = machine.write(machine.outside / "data")
    (machine.project / "absolute").symlink_to(data)
    (machine.project / "relative").symlink_to(f"../{machine.outside.name}")
    paths = [data, "absolute", "relative/data", f"../{machine.outside.name}/data", machine.write(machine.home / "data")]
    program = """
    for path in sys.argv[1:]:
        refusals(path)
        print(Path(path).read_text())
    """
    with machine.unharmed():
        assert machine.run(CHANGES + program, *paths).split() == ["precious"] * len(paths)


@every_way
def test_links_can_be_copied_and_removed(machine):
    machine.write(machine.outside / "data")
    machine.write("code/large.pt", LARGE)
    (machine.project / "code/data").symlink_to(machine.outside)
    (machine.project / "code/broken").symlink_to("missing")
    program = """
        shutil.copytree("code", "snapshot", symlinks=True)
        subprocess.run("cp -a code again && tar c code | tar x -C again", shell=True, check=True)
        print(Path("again/code/data/data").read_text(), os.path.getsize("snapshot/large.pt"))
        shutil.rmtree("code")
        """
    with machine.unharmed():
        assert machine.run(program).split() == ["precious", str(len(LARGE))]


@every_way
def test_paths_from_arguments_variables_and_links_lead_to_the_throwaway_files(machine):
    kept = machine.write(machine.outside / "kept")
    (machine.project / "link").symlink_to(machine.write("linked"))
    (machine.home / "shortcut").symlink_to(machine.project)
    project = machine.project
    machine.environment.update(OUT=f"{project}/a", LIST=f"/usr:{project}/b:", STORE=f"sqlite:///{project}/c")
    program = """
        assert sys.argv[3].endswith("/") and sys.argv[5].startswith("s3://") and "/copy/" not in sys.argv[5]
        variables = [os.environ["OUT"], os.environ["LIST"][len("/usr:") : -1], os.environ["STORE"][len("sqlite:///") :]]
        for path in [*variables, sys.argv[1], sys.argv[2].partition("=")[2], sys.argv[3] + "f", sys.argv[4], "link"]:
            Path(path).write_text("new")
        print(*(Path(name).read_text() for name in [*"abcdef", "linked", "../else where/kept"]))
        """
    arguments = [project / "d", f"--out={project}/e", f"{machine.home}/shortcut/", kept, f"s3:/{project}"]
    with machine.unharmed():
        assert machine.run(program, *arguments, scratch=[machine.outside]).split() == ["new"] * 8


@every_way
def test_the_home_folder_leads_to_the_throwaway_project_below_it(machine):
    machine.environment["HOME"] = str(machine.project.parent)
    machine.write("last.pt")
    with machine.unharmed():
        assert machine.run("(Path.home() / Path.cwd().name / 'last.pt').unlink(); print(os.listdir())") == "[]\n"


@every_way
@pytest.mark.parametrize("name", [".", "new/deeper"])
def test_a_vacant_scratch_folder_takes_writes_to_a_path_that_is_spelt_out(machine, name):
    folder = machine.outside / name
    program = f"""
        os.makedirs({str(folder / "run/locked")!r})
        Path({str(folder / "run/locked/last.pt")!r}).write_text("new")
        os.symlink({str(machine.project)!r}, {str(folder / "code")!r})
        os.chmod({str(folder / "run/locked")!r}, 0o500)
        """
    kept = machine.write("kept")
    machine.run(program, scratch=[folder])
    assert os.listdir(machine.outside) == [] and kept.exists()


@pytest.mark.parametrize("way", [LANDLOCK])
def test_large_files_are_linked_and_cannot_be_changed(machine):
    machine.write("data/large.pt", LARGE)
    named = machine.write("data/named.pt", LARGE)
    for number in range(2001):
        machine.write(f"images/{number}")
    program = """
    for path in "data/large.pt", "images/0":
        refusals(path)
    print(os.path.islink("data/large.pt"), os.path.getsize("data/large.pt"), len(os.listdir("images")))
    Path("data/named.pt").write_text("new")
    os.replace("data/named.pt", "data/large.pt")
    """
    with machine.unharmed():
        assert machine.run(CHANGES + program, scratch=[named]).split() == ["True", str(len(LARGE)), "2001"]


@pytest.mark.parametrize("way", [NAMESPACES, NOTHING])
def test_large_files_can_be_changed(machine):
    machine.write("large.pt", LARGE)
    with machine.unharmed():
        printed = machine.run("print(1, file=open('large.pt', 'a'), flush=True); print(os.path.getsize('large.pt'))")
    assert int(printed) == len(LARGE) + 2


@in_a_copy
def test_a_copy_leaves_out_environments_pipes_and_itself(machine):
    machine.write(".venv/pyvenv.cfg")
    os.mkfifo(machine.project / "pipe")
    machine.environment["TMPDIR"] = str(machine.write("tmp/kept").parent)
    printed = machine.run("print(os.path.islink('.venv'), Path('pipe').is_fifo(), len(list(os.walk('.'))))")
    assert printed.split() == ["True", "True", "2"]
    assert os.listdir(machine.project / "tmp") == ["kept"]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_mount_below_the_project(machine, is_named):
    for name in "notes", "logs/a", "data/list", "data/volume/a", "settings":
        machine.write(name)
    machine.write("large.pt", LARGE)
    (machine.project / "link").symlink_to("data/volume/a")
    program = """
        print(Path("link").read_text(), Path("settings").read_text(), os.path.getsize("large.pt"))
        for name in ["notes", "new", "logs/a", "data/list", "settings", *sys.argv[1:]]:
            Path(name).write_text("new")
        shutil.rmtree("logs", ignore_errors=True)
        print(os.path.exists("logs/a"))
        os.system("rm -rf ./* 2> /dev/null")
        """
    named, arguments = [machine.project / "data/volume"] * is_named, ["data/volume/a"] * is_named
    with machine.unharmed():
        printed = machine.run(program, *arguments, volumes=["data/volume", "settings"], scratch=named)
    assert printed.split() == ["precious", "precious", str(len(LARGE)), "False"]


@pytest.mark.parametrize("way, user", [(NAMESPACES, "root")])
def test_the_root_folder_can_be_a_scratch_folder(machine):
    """It is the nearest that exists when a program writes to a new folder such as /output."""
    path = str(machine.write(machine.outside / "data"))
    with machine.unharmed():
        printed = machine.run(f"os.remove({path!r}); print(os.path.exists({path!r}))", scratch=["/"])
    assert printed == "False\n"


@pytest.mark.parametrize("way", [NAMESPACES])
@pytest.mark.parametrize("place", ["/tmp", "/dev/shm"])
def test_shared_temporary_folders_are_thrown_away_too(machine, place):
    folder = shutil.copytree(machine.write("kept").parent, f"{place}/{machine.top.name}")
    try:
        program = f"print(Path({folder!r}, 'kept').read_text()); Path({folder + '.new'!r}).touch()"
        assert machine.run(program) == "precious\n" and not os.path.exists(f"{folder}.new")
    finally:
        shutil.rmtree(folder)


def test_data_that_lies_in_shared_memory_is_not_lost(machine):
    folder = shutil.copytree(machine.write("kept").parent, f"/dev/shm/{machine.top.name}")
    program = f"""
        os.chdir({folder!r})
        Path("../{machine.top.name}.new").touch()
        for line in "rm kept", "echo > kept", "mv kept ..", "mv ../{machine.top.name}.new kept", "chmod 0 kept":
            subprocess.run(line, shell=True)
        shutil.rmtree({folder!r}, ignore_errors=True)
        """
    try:
        for path in folder, f"{folder}/kept":
            os.chmod(path, 0o777)
        before = files_in(folder)
        machine.run(program)
        assert files_in(folder) == before
    finally:
        shutil.rmtree(folder)
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"{folder}.new")


def test_devices_and_what_a_gpu_driver_writes_stay_usable(machine):
    program = """
        from multiprocessing import Lock, shared_memory
        Path("/dev/null").write_text("gone")
        os.openpty()
        Path(f"/proc/self/task/{os.getpid()}/comm").write_text("cuda-EvtHandlr")
        with Lock():
            shared_memory.SharedMemory(create=True, size=8).unlink()
        print(Path("/proc/self/comm").read_text())
        """
    assert machine.run(program).strip() == "cuda-EvtHandlr"


@pytest.mark.parametrize("way", [NAMESPACES])
def test_what_a_library_writes_after_each_fork_is_contained(machine):
    """LLVM's OpenMP, which conda's torch uses, would otherwise find the file of another process with the same id."""
    code = f"""
        import os, tempfile
        from gradsafe_plugins.fix.containment import Containment
        project = os.getcwd()
        os.register_at_fork(after_in_child=lambda: open(f"{{project}}/{{os.getpid()}}", "w"))
        Containment({NAMESPACES!r}, (project,)).enter(tempfile.mkdtemp() + "/run")
        print(*sorted(os.listdir(project)))
        """
    done = machine.python("-c", textwrap.dedent(code))
    assert (done.stdout, os.listdir(machine.project)) == ("1 2\n", []), done.stderr
