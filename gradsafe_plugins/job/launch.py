"""`gradsafe run` and `gradsafe fix` run the user's program with this module, in-process and as `python` would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
import threading
import traceback
from dataclasses import dataclass
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType

from gradsafe_plugins.errors import InternalError

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Ending:
    """This says how a program ended. Its traceback or exit message has been printed already."""

    status: int = 0
    error: BaseException | None = None  # None after any successful end, sys.exit(0) included

    def exit_status(self) -> int:
        """Return the status to exit with. After Ctrl-C this raises, so that Python dies of SIGINT as shells expect."""
        if isinstance(self.error, KeyboardInterrupt):
            sys.excepthook = lambda *already_printed: None
            raise KeyboardInterrupt
        return self.status


@dataclass(frozen=True)
class Program:
    """A program is a script, folder, zip file or module, together with its arguments."""

    target: str  # a path, or the name of a module
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def words(self) -> list[str]:
        """Return what follows `python` on the command line."""
        return [*(["-m"] if self.is_module else []), self.target, *self.arguments]

    def check(self) -> None:
        """Raise ValueError if there is nothing to run, without importing any of the program."""
        if self.is_module:
            package = self.target.partition(".")[0]
            if self.target.endswith(".py") and os.path.isfile(self.target):
                raise ValueError(f"{self.target!r} is a file; leave out -m")
            if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)):
                raise ValueError(f"no module named {self.target!r}")
        elif not os.path.exists(self.target):
            hint = "; leave out the word 'python'" if self.target.startswith("python") else ""
            raise ValueError(f"cannot open {self.target!r}: no such file or folder{hint}")
        elif not os.access(self.target, os.R_OK):
            raise ValueError(f"cannot open {self.target!r}: permission denied")
        elif _is_importable(self.target) and not PathFinder.find_spec("__main__", [os.path.abspath(self.target)]):
            raise ValueError(f"{self.target!r} holds no __main__.py")

    def run(self) -> Ending:
        """Run the program to its end, threads included. It stays `__main__` afterwards, for its atexit handlers."""
        ended_by = None
        try:
            self._execute()
        except BaseException as error:
            ended_by = error
        ending = _announce(ended_by)  # outside `except`, where an error in sys.excepthook would be chained to it
        _wait_for_threads()
        return ending

    def _execute(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        if sys.version_info >= (3, 10):
            sys.orig_argv = [sys.executable, *self.words]

        adds_own_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
        if adds_own_folder:
            del sys.path[0]  # the folder that Python added for the `gradsafe` command
        path = os.path.join(os.getcwd(), self.target) if sys.version_info >= (3, 9) else self.target
        # The interpreter itself calls this. Unlike runpy's public functions, it does not undo __main__ and argv.
        run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
        if self.is_module:
            if adds_own_folder:
                sys.path.insert(0, os.getcwd())
            run_as_main(self.target)
        elif _is_importable(self.target):
            sys.path.insert(0, path)
            run_as_main("__main__", alter_argv=False)
        else:
            if adds_own_folder:
                sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
            _run_file(path, main)


def _is_importable(path: str) -> bool:
    """Return whether `path` is a folder or a zip file."""
    return pkgutil.get_importer(os.path.abspath(path)) is not None


def _run_file(path: str, main: ModuleType) -> None:
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    if isinstance(loader, SourcelessFileLoader):
        code = loader.get_code("__main__")
        assert code is not None
    else:
        # From bytes, so that a BOM or a coding line counts. get_code() would leave a __pycache__ behind.
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _announce(error: BaseException | None) -> Ending:
    """Print what Python prints when `error` ends a program."""
    if error is None:
        return Ending()
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return Ending(int(error.code), error) if error.code else Ending()
        print(error.code, file=sys.stderr)
        return Ending(1, error)

    drop_our_frames(error)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as chosen_exit:
        return Ending(_announce(chosen_exit).status, error)
    except Exception as hook_error:
        drop_our_frames(hook_error)
        print("Error in sys.excepthook:", file=sys.stderr)
        traceback.print_exc()
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, error.__traceback__)
    return Ending(1, error)


def drop_our_frames(error: BaseException | None, seen: set[int] | None = None) -> None:
    """Drop gradsafe's frames from the error's traceback, and from those of the errors that led to it."""
    seen = seen or set()
    if error is None or id(error) in seen or isinstance(error, InternalError):
        return
    seen.add(id(error))
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for entry in reversed(kept):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno or 0)
    error.__traceback__ = rebuilt
    drop_our_frames(error.__cause__, seen)
    drop_our_frames(error.__context__, seen)


def _wait_for_threads() -> None:
    """Wait for the program's threads, since training may go on in one after the script's last line."""
    if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        try:
            # Python calls this at exit. A plain join() would wait for ever on an idle ThreadPoolExecutor.
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt:
            print("KeyboardInterrupt", file=sys.stderr)
