"""The standard library under the layer: each program reads back what it wrote, and the disk stays as it was."""

import os
import sqlite3
import subprocess
from contextlib import closing

import pytest
from disk import files_in

from gradsafe_plugins.fix.scratch.shared_memory import remove_noted
from gradsafe_plugins.fix.scratch.storage import MAX_COPIED_BYTES

PROGRAMS = {
    "logs and archives": """
        import gzip, logging.handlers, shutil, tarfile, zipfile
        logging.basicConfig(handlers=[logging.handlers.RotatingFileHandler("old.txt", maxBytes=30, backupCount=1)])
        logging.error("first")
        logging.error("second")
        assert Path("old.txt.1").read_text() == "old\\nERROR:root:first\\n"
        with zipfile.ZipFile(shutil.make_archive("code", "zip", "data")) as archive:
            archive.extractall("unpacked")
        with tarfile.open("code.tgz", "w:gz") as archive:
            archive.add("unpacked")
        shutil.rmtree("unpacked")
        shutil.unpack_archive("code.tgz")
        shutil.copytree("unpacked", "copy")
        shutil.move("copy", "data")
        assert Path("data/copy/sample").read_text() == "sample" and gzip.open("code.tgz").read()
        """,
    "shelve": """
        import shelve
        for key in "ab":
            with shelve.open("data/cache") as shelf:
                shelf[key] = 1
        assert sorted(shelve.open("data/cache", "r")) == ["a", "b"]
        """,
    "a module that it wrote": """
        import helper
        Path("made.py").write_text("value = 2")
        os.mkdir("package")
        Path("package/__init__.py").write_text("value = 3")
        import made, package
        assert (helper.value, made.value, package.value) == (1, 2, 3)
        assert made.__file__ == os.path.abspath("made.py")
        """,
    "wrappers pass for the originals": """
        import io, pickle, shutil
        class Holder:
            remove = os.remove
        Holder().remove("old.txt")
        assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat]
        assert isinstance(open("helper.py", "rb").raw, io.FileIO) and isinstance(io.FileIO("new", "w"), io.RawIOBase)
        assert all(isinstance(entry, os.DirEntry) for entry in os.scandir())
        assert os.stat in os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
        """,
    "devices, sockets and shared memory": """
        import multiprocessing
        from multiprocessing.connection import Client, Listener
        for device in os.devnull, "/dev/stderr", "/proc/self/fd/1":
            Path(device).write_text("text")
        with Listener() as listener, Client(listener.address) as client:
            client.send(1)
            assert listener.accept().recv() == 1
        assert multiprocessing.Value("i", 3).value == 3
        """,
    "other programs find temporary files": """
        import tempfile
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in").write_text("text")
            subprocess.run(["cp", f"{folder}/in", f"{folder}/out"], check=True)
            os.rename(folder, "kept")
            os.mkdir(folder)
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(Path("kept/out").read_bytes())
        """,
    "python children": """
        os.mkdir("run")
        Path("run/child.py").write_text("import os; open('../old.txt', 'a').write(os.path.basename(os.getcwd()))")
        subprocess.run([sys.executable, "child.py"], cwd="run", env={}, check=True)
        assert os.system(f"{sys.executable} -c 'import helper, os; os.remove(helper.__file__)'") == 0
        assert Path("old.txt").read_text() == "old\\nrun" and not os.path.exists("helper.py")
        """,
    "python children after PYTHONPATH was set": """
        import multiprocessing
        os.environ["PYTHONPATH"] = "data"
        child = multiprocessing.get_context("spawn").Process(target=exec, args=["open('old.txt', 'a').write('1')"])
        child.start()
        child.join()
        del os.environ["PYTHONPATH"]
        Path("data/adds.py").write_text("open(%r, 'a').write('2')" % os.path.abspath("old.txt"))
        for start in "PYTHONPATH=data", "export A=1 PYTHONPATH='data' &&", "cd data;":
            assert os.system(f"{start} {sys.executable} -m adds") == 0
        assert Path("old.txt").read_text() == "old\\n1222"
        """,
    "processes append at once": """
        children = []
        for _ in range(4):
            children.append(os.fork())
            if not children[-1]:
                for _ in range(50):
                    os.makedirs("data/a/b", exist_ok=True)
                    with open("old.txt", "a") as log:
                        log.write("line\\n")
                os._exit(0)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
        assert Path("old.txt").read_text() == "old\\n" + "line\\n" * 200
        """,
    "sqlite": """
        import sqlite3
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (2)")
        reader = sqlite3.connect("file:runs.db?mode=ro", uri=True)
        assert reader.execute("select * from runs").fetchall() == [(1,), (2,)]
        os.mkdir("new ?#%")
        sqlite3.connect(Path("new ?#%/new.db")).execute("create table t (x)")
        assert os.listdir("new ?#%") == ["new.db"] and sqlite3.connect(":memory:")
        """,
}
SETUP = "import os, subprocess, sys\nfrom pathlib import Path"


@pytest.fixture
def unchanged(tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in {"old.txt": "old\n", "data/sample": "sample", "helper.py": "value = 1"}.items():
        (tmp_path / name).write_text(text)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table runs (id); insert into runs values (1)")
    with open(tmp_path / "huge", "wb") as sparse:
        sparse.truncate(MAX_COPIED_BYTES + 1)
    before = files_in(tmp_path)
    yield
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, under_layer, unchanged):
    under_layer(SETUP, PROGRAMS[name])


def test_a_huge_file_is_never_copied(under_layer, unchanged):
    program = """
        os.rename("huge", "data/huge")
        os.link("data/huge", "link")
        Path("link").touch()
        print(os.path.getsize("link"))
        try:
            open("data/huge", "r+b")
        except OSError as error:
            print(error)
        open("data/huge", "w").close()
        print(os.path.getsize("data/huge"))
        """
    size, refusal, emptied = under_layer(SETUP, program).splitlines()
    assert (int(size), int(emptied)) == (MAX_COPIED_BYTES + 1, 0)
    assert "up to 2 GB a run" in refusal and "'data/huge'" in refusal


def test_a_write_that_slips_past_the_wrappers_is_refused(under_layer, unchanged):
    program = """
        import sqlite3
        calls = (open, "old.txt", "w"), (os.remove, "old.txt"), (os.rename, "data", "gone"), (sqlite3.connect, "new.db")
        for function, *arguments in calls:
            try:
                function.__wrapped__(*arguments)
            except PermissionError as error:
                print(error)
        """
    assert under_layer(SETUP, program).count("went past its scratch layer") == 4


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_shared_memory_goes_with_the_run_that_made_it(under_layer):
    program = """
        import multiprocessing, signal
        from multiprocessing import resource_tracker, shared_memory
        memory = shared_memory.SharedMemory(create=True, size=1)
        lock = multiprocessing.get_context("spawn").Lock()
        print(os.environ["GRADSAFE_SCRATCH"], memory.name, "sem." + lock._semlock.name[1:], sep="\\n", flush=True)
        os.kill(resource_tracker._resource_tracker._pid, signal.SIGKILL)
        os._exit(0)
        """
    home, *names = under_layer(SETUP, program).splitlines()
    assert set(names) <= set(os.listdir("/dev/shm"))
    remove_noted(home)
    assert set(names).isdisjoint(os.listdir("/dev/shm"))


def test_a_pipe_reaches_its_reader(under_layer, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE) as reader:
        under_layer("with open('pipe', 'w') as pipe: pipe.write('text')")
        assert reader.stdout.read() == b"text"


def test_the_users_sitecustomize_still_runs(under_layer, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    assert under_layer("pass", PYTHONPATH=str(tmp_path)) == "customized\n"
    assert os.listdir(tmp_path) == ["sitecustomize.py"]
