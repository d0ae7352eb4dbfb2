"""Runs the commands of a page in a new folder that looks like a clone, and gives the page with their real output."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from manual.pages import ANY, KITS, ROOT, blocks_of, matches, read, rewritten

TORCH = ("torch", "torch._dynamo")
FRAMEWORKS = (*TORCH, "lightning.pytorch.cli", "accelerate", "transformers.trainer", "mmengine.runner", "mmcv.runner")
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
    """Return the variables for the commands, without those that would change how their output looks."""
    kept = {name: value for name, value in os.environ.items() if not re.match("PYTEST_|GIT_|CI$|FORCE_COLOR", name)}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**kept, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "120", "NO_COLOR": "1"}


class Runner:
    """Runs pages. It starts one server with torch for the docs, and one with the frameworks for their guides."""

    def __init__(self):
        self._servers = {}

    def close(self):
        for server in self._servers.values():
            server.communicate()

    def run_page(self, page):
        """Return the page's text, in which any output that differs from the real one is replaced."""
        text = read(page)
        pieces, end = [], 0
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve() / "project"
            for name in ("examples", *map(os.path.dirname, KITS)):
                shutil.copytree(ROOT / name, folder / name)
            subprocess.run(["git", "init", "-q"], cwd=folder, env=environment(), check=True)
            for block in blocks_of(text):
                if block.is_excused:
                    continue
                if block.language == "console":
                    lines = self._run_block(block, folder, FRAMEWORKS if page in KITS else TORCH)
                    pieces += [text[end : block.span[0]], *(f"{line}\n" for line in lines)]
                    end = block.span[1]
                else:
                    _write_file(block, folder, page)
        return "".join(pieces) + text[end:]

    def _run_block(self, block, folder, modules):
        for command, shown in block.commands:
            if command != STATUS:
                status, real = self._run_command(command, folder, modules)
                yield from [f"$ {command}", *rewritten(shown, real)]
                if status:
                    yield from [f"$ {STATUS}", str(status)]

    def _run_command(self, command, folder, modules):
        """Return the exit status, and the lines of standard output and standard error together."""
        output = folder.parent / "output.txt"
        output.write_bytes(b"")
        if forked := FORKED.fullmatch(command):
            program, *words = shlex.split(forked[2], comments=True)
            variables = dict(word.split("=", 1) for word in forked[1].split())
            request = {
                "words": [*PYTHONS[program], *words],
                "folder": str(folder),
                "variables": {**variables, "IPYTHONDIR": str(folder.parent / "ipython")},
                "stdout": forked[3] or str(output),
                "stderr": str(output),
            }
            server = self._server_with(modules)
            print(json.dumps(request), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        else:
            with output.open("ab") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                status = subprocess.call(["bash", "-c", command], cwd=folder, env=environment(), **streams)
        text = output.read_text(encoding="utf-8").replace(f"{folder}/", "")
        return status, [line.rstrip() for line in text.strip("\n").splitlines()]

    def _server_with(self, modules):
        if modules not in self._servers:
            # A finding lists its callers but for the standard library's, so the server's code takes a name from there.
            source = f"open({str(Path(__file__).with_name('server.py'))!r}).read()"
            start = f"import runpy; exec(compile({source}, runpy.__file__, 'exec'))"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            server = subprocess.Popen([sys.executable, "-c", start, *modules], env=environment(), **pipes)
            assert "ready\n" in server.stdout, f"the server could not import {modules}"
            self._servers[modules] = server
        return self._servers[modules]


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
