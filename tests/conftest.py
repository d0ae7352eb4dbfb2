import contextlib
import gc
import os
import re

os.environ.setdefault("OMP_NUM_THREADS", "1")

import forks
import pytest
import second_device
import torch
from commands import gradsafe, python, restricted, write  # noqa: F401
from skips import LOG, pytest_collectreport, pytest_runtest_logreport  # noqa: F401

IN_OWN_PROCESS = "GRADSAFE_TEST_IN_OWN_PROCESS"


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "second", "cuda"],
        default="cpu",
        help="what the `device` fixture gives; with second or cuda, only the tests that use it run",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "own_process: run in a fresh process, since a failure may crash or spoil it")
    config.addinivalue_line("markers", "preloaded: `python` and `gradsafe run` start with torch imported; see forks.py")
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda: torch {torch.__version__} sees no CUDA device")
    if config.option.device != "cuda":
        os.environ["TRITON_INTERPRET"] = "1"
    if config.option.device == "second":
        # Before anything can run a backward. Without a compiler, the fixture tells each test.
        with contextlib.suppress(second_device.NoCompiler):
            second_device.load()


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        fixtures = getattr(item, "fixturenames", ())
        if "host_device" in fixtures:
            return config.option.device == "second"
        if "accelerator_device" in fixtures:
            return config.option.device != "cpu"
        return config.option.device == "cpu" or "device" in fixtures

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("own_process") or os.environ.get(IN_OWN_PROCESS):
        return None
    config = pyfuncitem.config
    options = ["-qrs", "-pno:cacheprovider", f"--device={config.option.device}", f"--tb={config.option.tbstyle}"]
    environment = {IN_OWN_PROCESS: "1", LOG: ""}
    result = forks.run("-m", "pytest", *options, pyfuncitem.nodeid, cwd=config.rootpath, env=environment)
    if result.returncode:
        pytest.fail(f"its process exited with {result.returncode}\n{result.stdout}{result.stderr}", pytrace=False)
    if reason := re.search(r"^SKIPPED \S+ \S+ (.*)", result.stdout, re.MULTILINE):
        pytest.skip(reason[1])
    return True


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """The checker searches the heap for optimizers and models. Hiding what imports left there makes that quick."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def device(pytestconfig):
    """The device that `--device` names."""
    if pytestconfig.option.device != "second":
        return torch.device(pytestconfig.option.device)
    try:
        return second_device.load()
    except second_device.NoCompiler as error:
        pytest.skip(str(error))


@pytest.fixture
def host_device(device):
    """The second device, for tests that make sense on no other. They are selected only by `--device second`."""
    return device


@pytest.fixture
def accelerator_device(device):
    """The GPU or the second device, for tests that make no sense on the CPU."""
    return device
