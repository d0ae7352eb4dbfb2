"""What a user installs works away from the checkout. torch is borrowed from the environment that runs the tests."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from gradsafe_plugins.explanations import explanation_of

CHECKOUT = Path(__file__).parents[2]
# With the build tools of this environment, so that nothing is downloaded.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]

# Older ones cannot build a wheel on their own.
pytest.importorskip("setuptools", minversion="70.1")


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files beside its source."""
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    shutil.copy(CHECKOUT / ".gitignore", source)
    return source


@pytest.fixture
def scripts(tmp_path):
    """The bin folder of a new environment."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    # The .pth files of a folder that is added this way are not read, so the editable install stays out of reach.
    borrowed = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return tmp_path / "env" / "bin"


def assert_it_works(scripts, folder):
    (folder / "train.py").write_text(explanation_of("saved-tensor-mutated").wrong)
    home = Path(run(scripts / "python", "-c", "import gradsafe_plugins as g; print(g.__path__[0])", cwd=folder).strip())
    assert scripts.parent in home.parents
    assert files_in(home) == files_in(folder / "source" / "gradsafe_plugins")
    assert not any((home.parent / kit).exists() for kit in ("lightning", "accelerate", "mmcv_hooks", "tests"))

    assert (home.parent / "gradsafe-job.pth").exists()
    assert "When to ignore it" in run(scripts / "gradsafe", "explain", "stale-graph", cwd=folder)
    run(scripts / "gradsafe", "run", "--report", "report.json", "train.py", cwd=folder)
    assert "1 repaired" in run(scripts / "gradsafe", "report", "report.json", "--html", "page.html", cwd=folder)
    gate = ["--fail-on", "error", "--sarif", "out.sarif"]
    assert "1 finding" in run(scripts / "gradsafe", "report", "report.json", *gate, cwd=folder, status=1)
    assert "score *= 2" in (folder / "page.html").read_text()


def assert_the_plugin_works(scripts, folder):
    """Also in a job, where pytest finds the package imported already and wants to rewrite its modules."""
    tests = "from gradsafe_plugins import Checker\ndef test_train():\n    import train\ndef test_nothing():\n    pass\n"
    (folder / "test_train.py").write_text(tests)
    command = [scripts / "gradsafe", "exec", scripts / "python", "-m", "pytest", "-Werror::pytest.PytestWarning"]
    shown = run(*command, "--gradsafe", "test_train.py", cwd=folder, status=1)
    assert "score *= 2" in shown and "1 failed, 1 passed" in shown
    assert "1 passed" in run(*command, "test_train.py::test_nothing", cwd=folder)


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


def test_a_wheel(source, scripts, tmp_path):
    run(scripts / "python", "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("dist/*.whl")
    run(scripts / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", wheel, cwd=tmp_path)
    assert_it_works(scripts, tmp_path)
    assert_the_plugin_works(scripts, tmp_path)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url(source, scripts, tmp_path):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *settings, *words, cwd=source)
    (shown,) = re.findall(r"^pip install (git\+\S+)", (CHECKOUT / "README.md").read_text(encoding="utf-8"), re.M)
    url = shown.replace("https://YOUR-HOST/YOUR-COPY.git", source.as_uri())
    assert url.startswith("git+file://")
    run(scripts / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", url, cwd=tmp_path)
    assert_it_works(scripts, tmp_path)
