"""`gradsafe run` against `python` itself: the same program must see and print the same things under both."""

import py_compile
import signal
import zipfile

import pytest

PROBE = """
import sys
import __main__
print(sys.argv, sys.path)
print(__name__, __file__, __package__, __spec__ and __spec__.name, __doc__, vars().get("__cached__"))
print(type(__loader__).__name__, type(__builtins__).__name__, sorted(vars(__main__)), vars(__main__) is globals())
def annotated(x: int): pass
print(annotated.__annotations__)
"""
NOTHING_CHECKED = "gradsafe: nothing was checked, because no backward ran while checking was on\n"


@pytest.fixture
def same_as_python(python, gradsafe):
    def same_as_python(*words):
        bare, ours = python(*words), gradsafe("run", *words)
        assert NOTHING_CHECKED in ours.stderr
        assert ours.stdout == bare.stdout
        assert ours.stderr.replace(NOTHING_CHECKED, "") == bare.stderr
        assert ours.returncode == bare.returncode
        return ours

    return same_as_python


@pytest.mark.parametrize(
    "words",
    [
        ["probe.py"],
        ["./package/../probe.py"],
        ["odd dir é/no extension"],
        ["link.py"],
        ["probe.pyc"],
        ["package"],
        ["package.zip"],
        ["-m", "probe"],
        ["-m", "package"],
        ["-m", "package.inner"],
        ["probe.py", "-h", "--ignore", "--report", "x", "-m", "--re", "--", "", "a b", "--"],
        ["probe.py", "--", "x"],
        ["-m", "probe", "--", "-m", "--help"],
    ],
    ids=" ".join,
)
def test_the_program_sees_what_python_would_show_it(words, write, tmp_path, same_as_python):
    for name in ("probe.py", "odd dir é/no extension", "package/__main__.py", "package/inner.py"):
        write(name, PROBE)
    write("package/__init__.py", "import sys; print('importing', sys.argv)")
    (tmp_path / "link.py").symlink_to(tmp_path / "package/inner.py")
    py_compile.compile(str(tmp_path / "probe.py"), str(tmp_path / "probe.pyc"))
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)

    assert "__main__" in same_as_python(*words).stdout


def test_the_installed_command_finds_modules_in_the_current_folder(write, python):
    write("probe.py", PROBE)
    write("bin/gradsafe", "import sys\nfrom gradsafe_plugins.cli import main\nsys.exit(main())")
    assert python("bin/gradsafe", "run", "-m", "probe").stdout == python("-m", "probe").stdout != ""


def test_isolated_mode_keeps_the_scripts_folder_off_the_path(write, python):
    write("probe.py", PROBE)
    assert python("-I", "-m", "gradsafe_plugins", "run", "probe.py").stdout == python("-I", "probe.py").stdout != ""


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import sys; sys.exit()", 0),
        ("import sys; sys.exit(7)", 7),
        ("import sys; sys.exit('no data')", 1),
        ("def f():\n    1 / 0\nf()", 1),
        ("try:\n    1 / 0\nexcept Exception as e:\n    raise KeyError('k') from e", 1),
        ("def broken(:\n", 1),
        ("import sys\nsys.excepthook = lambda *e: print('hook', e[2].tb_frame.f_code.co_name)\n1 / 0", 1),
        ("import sys\nsys.excepthook = lambda *e: sys.exit(9)\n1 / 0", 9),
        ("import os, signal, time\nos.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    ],
)
def test_it_ends_as_under_python(source, status, write, same_as_python):
    write("train.py", "import atexit; atexit.register(print, 'at exit')\n" + source)
    assert same_as_python("train.py").returncode == status


def test_a_modules_traceback_is_pythons(write, same_as_python):
    write("train.py", "1 / 0")
    assert "ZeroDivisionError" in same_as_python("-m", "train").stderr


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfprint(ascii('\xc3\xa9'))\r\n", b"# coding: latin-1\r\nif 1:\r\n\tprint(ascii('\xe9'))"],
)
def test_sources_are_decoded_as_by_python(content, write, same_as_python, tmp_path):
    write("train.py", content)
    assert same_as_python("train.py").stdout == "'\\xe9'\n"
    assert not (tmp_path / "__pycache__").exists()


def test_threads_finish_and_atexit_handlers_can_pickle_main_classes(write, same_as_python):
    write(
        "train.py",
        """
        import atexit, pickle, sys, threading
        from concurrent.futures import ThreadPoolExecutor

        class Config: pass

        def outlive_the_script():
            threading.main_thread().join()
            print("thread")

        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Config()))), sys.argv))
        idle_pool = ThreadPoolExecutor()
        idle_pool.submit(int).result()
        threading.Thread(target=outlive_the_script).start()
        """,
    )
    assert same_as_python("train.py", "x").stdout == "thread\n<class '__main__.Config'> ['train.py', 'x']\n"


def test_a_forked_child_prints_no_second_summary(write, gradsafe):
    write("train.py", "import os\nif os.fork():\n    os.wait()")
    assert gradsafe("run", "train.py").stderr == NOTHING_CHECKED


def test_a_failing_import_of_torch_shows_none_of_our_frames(write, same_as_python):
    write("torch.py", "raise ImportError('libtorch is missing')")
    write("train.py", "import torch")
    assert "libtorch is missing" in same_as_python("train.py").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name what to run"),
        (["absent.py"], "'absent.py': no such file"),
        (["python", "train.py"], "leave out the word 'python'"),
        (["."], "holds no __main__.py"),
        (["-m", "absent.train"], "no module named 'absent.train'"),
        (["-m", "train.py"], "leave out -m"),
        (["--check-iters", "0", "train.py"], 'a positive whole number or "all"'),
        (["--check-iters", "many", "train.py"], 'a positive whole number or "all"'),
        (["--on-violation", "fix", "train.py"], "anomaly"),
        (["--ignore", "leak", "train.py"], "gradient-leak"),
        (["--max-copy-mb", "nan", "train.py"], "0 or more"),
        (["--report", "absent/report.json", "train.py"], "does not exist"),
        (["--report", ".", "train.py"], "is a folder"),
        (["--report", "", "train.py"], "must be the path of a file"),
        (["--report", "train.py", "train.py"], "would overwrite a program"),
    ],
)
def test_bad_input_fails_before_the_program_starts(words, message, write, gradsafe):
    script = write("train.py", "print('started')")
    result = gradsafe("run", *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert script.read_text() == "print('started')"
