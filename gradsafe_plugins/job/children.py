"""Hands the job on to the processes that this one starts."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable, MutableMapping

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.job import BOOT

TICKET = "GRADSAFE_JOB"
ISOLATED = "a Python was started with -I, -E or -S, which keeps gradsafe out of it"


def hand_on(ticket: str, environment: MutableMapping[str, str]) -> None:
    """Make a Python that starts with this environment join the job."""
    environment[TICKET] = ticket
    environment["PYTHONPATH"] = os.pathsep.join([BOOT, *_own_path(environment)])


def withhold(environment: MutableMapping[str, str]) -> None:
    """Undo `hand_on`."""
    if environment.pop(TICKET, None) is not None:
        path = _own_path(environment)
        environment["PYTHONPATH"] = os.pathsep.join(path)
        if not path:
            del environment["PYTHONPATH"]


def _own_path(environment: MutableMapping[str, str]) -> list[str]:
    path = os.fsdecode(environment.get("PYTHONPATH", ""))
    return [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []


def wrap_subprocess(replacements: Replacements, ticket: Callable[[], str], on_blind: Callable[[str], None]) -> None:
    """A program may give its child an environment or a PYTHONPATH of its own making."""
    popen = sys.modules["subprocess"].Popen
    original = popen.__init__

    @functools.wraps(original)
    def __init__(process: Any, *args: Any, **kwargs: Any) -> None:
        if replacements.live and len(args) <= 10:  # the next one would be `env`
            given = kwargs.get("env")
            if given is None:
                hand_on(ticket(), os.environ)
            else:
                kwargs["env"] = {os.fsdecode(name): value for name, value in given.items()}
                hand_on(ticket(), kwargs["env"])
            if ignores_environment(args[0] if args else kwargs.get("args")):
                on_blind(ISOLATED)
        original(process, *args, **kwargs)

    replacements.replace(popen, "__init__", __init__)


def ignores_environment(command: object) -> bool:
    """Whether this starts a script or module in a Python that reads no PYTHONPATH or no sitecustomize."""
    if not isinstance(command, (list, tuple)) or not command:
        return False
    if not os.path.basename(str(command[0])).startswith("python"):
        return False
    flags = ""
    words = map(str, command[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif not word.startswith("-") or word.endswith("m"):
            return bool(set(flags + word * word.startswith("-")) & set("IES"))
        elif word.endswith("c"):
            break  # libraries ask an isolated Python about itself in this way
        elif word[1:2] not in ("W", "X", "-"):
            flags += word
    return False


def wrap_multiprocessing(
    replacements: Replacements,
    ticket: Callable[[], str],
    on_blind: Callable[[str], None],
    on_enter: Callable[[object], None],
    on_leave: Callable[[BaseException | None], None],
) -> None:
    """In a child, `on_enter` gets its target. It ends with `on_leave`, since it may run no atexit handlers."""
    base = sys.modules["multiprocessing.process"].BaseProcess
    start, bootstrap = base.start, base._bootstrap

    @functools.wraps(start)
    def tapped_start(process: Any) -> None:
        if replacements.live:
            hand_on(ticket(), os.environ)
        start(process)
        passes_flags = not type(process._popen).__module__.endswith("popen_fork")
        if replacements.live and passes_flags and (sys.flags.ignore_environment or sys.flags.no_site):
            on_blind(ISOLATED)

    def tapped_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if not replacements.live:
            return bootstrap(process, *args, **kwargs)
        run, errors = process.run, []

        def followed_run() -> None:
            del process.run
            try:
                on_enter(getattr(process, "_target", None))
                run()
            except BaseException as error:
                errors.append(error)
                raise

        process.run = followed_run
        try:
            return bootstrap(process, *args, **kwargs)
        finally:
            on_leave(errors.pop() if errors else None)

    replacements.replace(base, "start", tapped_start)
    replacements.replace(base, "_bootstrap", tapped_bootstrap)
