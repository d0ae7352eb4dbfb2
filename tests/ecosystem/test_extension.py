"""A real C++ extension, whose writes move no version."""

import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from loops import checked, close, outcomes, stop_of, train
from support import line_of

from gradsafe_plugins import GradSafeError


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    home, target = Path(torch.__file__).parent, tmp_path_factory.mktemp("extension") / "doubling.so"
    folders = [home / "include", home / "include/torch/csrc/api/include", sysconfig.get_paths()["include"]]
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-shared", "-fPIC", "-w", "-std=c++20", abi, *(f"-I{folder}" for folder in folders), f"-L{home / 'lib'}"]
    source, libraries = Path(__file__).with_name("doubling.cpp"), ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, *libraries, "-o", target], check=True)
    spec = importlib.util.spec_from_file_location("doubling", target)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del module.__file__  # it cannot be unloaded, and would keep the late faults of other tests from being repaired


def test_each_way_to_call_it_is_named_as_closely_as_it_can_be(extension):
    """This is one test, so that only one of pytest's workers compiles the extension."""

    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, write):
            write(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2, None

    def calling(write):
        return lambda net, h: Doubles.apply(h.tanh(), write)  # applied

    def declared(x):
        torch.ops.doubling.declared(x)  # the writer

    def undeclared(x):
        torch.ops.doubling.undeclared(x)  # the writer

    def outside_any_function(net, h):
        y = h.tanh()  # saved
        extension.double_values(y)
        return y

    got, report = checked(train, calling(declared))
    assert close(got, train(lambda net, h: h.tanh() * 2))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    assert report.findings[0].culprit.line == line_of(declared, "# the writer")

    culprit = stop_of(calling(undeclared), "cpu").culprit
    assert (culprit.line, culprit.operation) == (line_of(undeclared, "# the writer"), "doubling.undeclared")

    culprit = stop_of(calling(extension.double_values), "cpu").culprit
    assert (culprit.line, culprit.operation) == (line_of(calling, "# applied"), "Doubles.forward")

    calls = []

    def late_and_then_divided(net, h):
        calls.append(None)
        return outside_any_function(net, h).div_(2) if len(calls) > 4 else h

    with pytest.raises(GradSafeError, match="extension doubling may have written"):
        checked(train, late_and_then_divided, check_iters=2)

    finding = stop_of(outside_any_function, "cpu")
    assert finding.culprit is None and finding.victims[0].line == line_of(outside_any_function, "# saved")
