"""Runs the commands of a page in a new folder that looks like a clone, and gives the page with their real output."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import forks
from manual.pages import ANY, KITS, ROOT, blocks_of, matches, read, rewritten

FRAMEWORKS = ("lightning.pytorch.cli", "accelerate", "transformers.trainer", "mmengine.runner", "mmcv.runner")
# A command that starts with one of these is forked from a server. Any other goes to bash.
PYTHONS = {
    "python": [],
    "gradsafe": ["-m", "gradsafe_plugins"],
    "pytest": ["-m", "pytest"],
    "ipython": ["-m", "IPython"],
}
FORKED = re.compile(rf"((?:\w+=\S+ )*)((?:{'|'.join(PYTHONS)}) [^|;&<>$]*?)(?: > (\S+))?")
STATUS = "echo $?"


def environment():
    """Return the variables that would change how the commands' output looks, with None for those to remove."""
    removed = dict.fromkeys(name for name in os.environ if re.match("PYTEST_|GIT_|CI$|FORCE_COLOR", name))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**removed, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "120", "NO_COLOR": "1"}


def _whole(changes):
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def run_page(page):
    """Return the page's text, in which any output that differs from the real one is replaced."""
    text = read(page)
    pieces, end = [], 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve() / "project"
        for name in ("examples", *map(os.path.dirname, KITS)):
            shutil.copytree(ROOT / name, folder / name)
        subprocess.run(["git", "init", "-q"], cwd=folder, env=_whole(environment()), check=True)
        for block in blocks_of(text):
            if block.is_excused:
                continue
            if block.language == "console":
                lines = _run_block(block, folder, FRAMEWORKS if page in KITS else ())
                pieces += [text[end : block.span[0]], *(f"{line}\n" for line in lines)]
                end = block.span[1]
            else:
                _write_file(block, folder, page)
    return "".join(pieces) + text[end:]


def _run_block(block, folder, modules):
    for command, shown in block.commands:
        if command != STATUS:
            status, real = _run_command(command, folder, modules)
            yield from [f"$ {command}", *rewritten(shown, real)]
            if status:
                yield from [f"$ {STATUS}", str(status)]


def _run_command(command, folder, modules):
    """Return the exit status, and the lines of standard output and standard error together."""
    if forked := FORKED.fullmatch(command):
        program, *words = shlex.split(forked[2], comments=True)
        variables = dict(word.split("=", 1) for word in forked[1].split())
        variables = {**environment(), **variables, "IPYTHONDIR": str(folder.parent / "ipython")}
        target = forked[3]
        result = forks.run(
            *PYTHONS[program], *words, cwd=folder, env=variables, modules=modules, merges_output=not target
        )
        if target:
            (folder / target).write_text(result.stdout, encoding="utf-8")
        text = result.stderr if target else result.stdout
    else:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(
            ["bash", "-c", command], cwd=folder, env=_whole(environment()), encoding="utf-8", **streams
        )
        text = result.stdout
    return result.returncode, [line.rstrip() for line in text.replace(f"{folder}/", "").strip("\n").splitlines()]


def _write_file(block, folder, page):
    place = f"{page}:{block.line}"
    assert block.file, f"{place}: nothing runs this block; tests/manual/pages.py says how to mark it"
    path = folder / block.file
    if path.exists():
        excerpt = [ANY, *(line.strip() for line in block.body.splitlines()[1:]), ANY]
        lines = [line.strip() for line in path.read_text(encoding="utf-8").splitlines()]
        assert matches(excerpt, lines), f"{place}: {block.file} does not have these lines"
    else:
        commands = [
            command for other in blocks_of(read(page)) if other.language == "console" for command, _ in other.commands
        ]
        is_used = path.name == "pyproject.toml" or any(block.file in command.split() for command in commands)
        assert is_used, f"{place}: no command runs {block.file}"
        path.write_text(block.body, encoding="utf-8")
