import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest
import restrictions
from disk import files_in

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, NOTHING, Containment
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.job.launch import Program

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]

# Namespaces put an overlay on /tmp, so a folder there could not stand for one that is read-only.
PLACE = "/var/tmp"
FORBIDDEN = {NAMESPACES: "", LANDLOCK: "namespaces", NOTHING: "namespaces landlock"}
# These do not use the code under test, whose faults would otherwise pass for a kernel's lacks.
PROBES = {
    NAMESPACES: """
        take_own_mounts()
        call("unshare", 0x68000000)
        if os.fork():
            sys.exit(bool(os.wait()[1]))
        call("mount", "proc", "/proc", "proc", 0, None)
        call("mount", "tmpfs", "/dev/shm", "tmpfs", 0, None)
        os.chdir("/dev/shm")
        for name in "luw":
            os.mkdir(name)
        call("mount", "overlay", "l", "overlay", 0, "lowerdir=l,upperdir=u,workdir=w,userxattr")
        call("syscall", 442, -100, "/", 0x8000, struct.pack("4Q", 1, 0, 0, 0), 32)
        """,
    LANDLOCK: 'call("syscall", LANDLOCK_CREATE_RULESET, None, 0, 1)',
    NOTHING: "",
}


@functools.lru_cache(None)
def lack_of(way, user):
    """Why this machine cannot contain a run of that user in that way, if it cannot."""
    if user == "root" and os.getuid():
        return "needs root"
    code = f"from restrictions import *\n{textwrap.dedent(PROBES[way])}"
    words = [sys.executable, restrictions.__file__, user, "-c", code]
    done = subprocess.run(words, cwd=os.path.dirname(restrictions.__file__), capture_output=True, text=True)
    return f"this system cannot run as {user} under {way}: {done.stderr[-100:].strip()}" if done.returncode else ""


class Machine:
    """A user's project, home folder and temporary folder, and another folder of theirs."""

    def __init__(self, top, way, user):
        self.top, self.way, self.user = top, way, user
        self.project, self.outside = top / "work/my project, v1:é", top / "work/else where"
        self.home, self.temporary = top / "home", top / "tmp"
        for folder in self.project, self.outside, self.home, self.temporary:
            folder.mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        own = {"HOME": str(self.home), "TMPDIR": str(self.temporary), "PYTHONUNBUFFERED": "1", "no_proxy": "*"}
        self.environment = {**inherited, **own, "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, name, text="precious"):
        """A relative name is that of a file in the project."""
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def allows(self, way):
        return not lack_of(way, self.user)

    def hand_over(self):
        if self.user == "user" and os.getuid() == 0:
            for path in [self.top, *self.top.rglob("*")]:
                if path.lstat().st_uid == 0:
                    os.lchown(path, restrictions.NOBODY, restrictions.NOBODY)

    def processes(self):
        """The command lines that name one of this machine's files."""
        lines = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                lines.append(os.fsdecode(path.read_bytes()))
        return [line for line in lines if str(self.top) in line]

    @contextlib.contextmanager
    def unharmed(self):
        """The block must change no file of the user's, and leave neither a temporary file nor a process."""
        self.hand_over()
        before = files_in(self.top / "work"), files_in(self.home)
        yield
        assert (files_in(self.top / "work"), files_in(self.home)) == before
        assert os.listdir(self.temporary) == []
        assert self.processes() == []

    def start(self, *words, volumes=(), **streams):
        """Start Python in the project, as this machine's user, with all stronger ways forbidden."""
        names = " ".join([self.user, FORBIDDEN[self.way], *(f"volume={path}" for path in volumes)])
        return subprocess.Popen(
            [sys.executable, restrictions.__file__, names, *map(str, words)],
            cwd=self.project,
            env=self.environment,
            encoding="utf-8",
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        )

    def python(self, *words, **options):
        self.hand_over()
        process = self.start(*words, **options)
        try:
            stdout, stderr = process.communicate(timeout=600)
        finally:
            process.terminate()
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def fix(self, *words, **options):
        return self.python("-m", "gradsafe_plugins", "fix", *words, **options)

    def containment(self, scratch=(), allows_network=False):
        scratch = tuple(map(str, scratch))
        return Containment(self.way, (str(self.project), *scratch), scratch, allows_network)

    def run(self, code, *arguments, volumes=(), **consents):
        """Run contained code that needs no torch and must succeed. Returns what it printed."""
        if volumes and not self.allows(NAMESPACES):
            pytest.skip("needs namespaces to make a mount")
        code = f"import os, shutil, subprocess, sys\nfrom pathlib import Path\n{textwrap.dedent(code)}"
        settings = json.dumps(vars(self.containment(**consents)))
        done = self.python(Path(__file__).with_name("contain.py"), settings, code, *arguments, volumes=volumes)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def trial(self, *arguments, seconds=600, **consents):
        """Of train.py, for a runner in this process."""
        program = Program("train.py", tuple(map(str, arguments)))
        return Trial(program, str(self.project), seconds, self.containment(**consents), iterations=100)


@contextlib.contextmanager
def new_machine(way, user):
    if not os.access(PLACE, os.W_OK):
        pytest.skip(f"needs to write in {PLACE}")
    if lack := lack_of(way, user):
        pytest.skip(lack)
    with tempfile.TemporaryDirectory(dir=PLACE) as top:
        yield Machine(Path(top).resolve(), way, user)


@pytest.fixture(params=[NAMESPACES, LANDLOCK])
def way(request):
    return request.param


@pytest.fixture(params=["root", "user"])
def user(request):
    return request.param


@pytest.fixture
def machine(way, user):
    with new_machine(way, user) as machine:
        yield machine


@pytest.fixture
def own_machine(way):
    """For the user who runs the tests."""
    with new_machine(way, "user" if os.getuid() else "root") as machine:
        yield machine


@pytest.fixture(scope="session")
def shared_runner():
    with Runner() as runner:
        yield runner


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Server:
    """Answers every request with success, and keeps what it was sent."""

    def __init__(self, family, address):
        self.heard = []
        self.socket = socket.socket(family)
        self.socket.bind(address)
        self.socket.listen()
        self.address = self.socket.getsockname()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.address[1]}"

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                with self.socket.accept()[0] as connection:
                    self.heard.append(connection.recv(10**6))
                    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                    connection.recv(10**6)  # closing before the rest of a request has come would reset it

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.socket.close()


@pytest.fixture
def serve():
    """Start a server on a Unix socket, or else on the loopback."""
    with contextlib.ExitStack() as servers:

        def serve(name=None):
            server = Server(socket.AF_UNIX, str(name)) if name else Server(socket.AF_INET, ("127.0.0.1", 0))
            servers.callback(server.close)
            return server

        yield serve
