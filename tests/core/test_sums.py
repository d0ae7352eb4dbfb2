"""The checksum of one tensor: what it sees, for which types and layouts, and what it costs."""

import math

import pytest
import torch
from support import TORCH, needs_torch2

from gradsafe_plugins._torch.sums import are_comparable, changes, noise_of, rounding_of, sums_of
from gradsafe_plugins._torch.tensors import storage_of


def change_by(write, tensor):
    with torch.no_grad():
        before = sums_of(tensor)
        write(tensor)
        after = sums_of(tensor)
    assert are_comparable(before, after)
    return changes([(before, after)]).get(0, 0.0)


NAMES = "float64 float32 float16 bfloat16 complex64 complex128 int64 int32 int16 int8 uint8 bool"
NEWER = "float8_e4m3fn float8_e5m2 uint16 uint32 uint64"
DTYPES = [getattr(torch, name) for name in f"{NAMES} {NEWER}".split() if hasattr(torch, name)]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "columns": lambda x: x[..., 3:9],
    "gaps everywhere": lambda x: x[::2, 1::3, 1:-1:2],
    "expanded": lambda x: x[:1, :, 2:3].expand(5, -1, 7),
    "scalar": lambda x: x[1, 2, 3],
    "a multiple of the row length": lambda x: x[:, :, 0].t()[:61],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_the_last_element_is_seen_in_every_type_and_layout(dtype, view):
    base = torch.zeros(6, 200, 20).to(dtype)
    tensor = VIEWS[view](base)
    last = tensor[(-1,) * tensor.dim()]
    assert change_by(lambda _: None, tensor) == 0
    assert change_by(lambda _: last.copy_(torch.ones(()).to(dtype)), tensor) > rounding_of(sums_of(tensor))


def test_a_neighbour_in_the_storage_is_not_seen(device):
    base = torch.randn(50, 40, device=device)
    assert change_by(lambda _: base[:, 20:].zero_(), base[:, :20]) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [64, 61, 122])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.copy_(x.flip(0)),
        lambda x: x.copy_(x.flip(1)),
        lambda x: x.copy_(torch.rand(x.shape).mul(4).softmax(1)),
    ],
    ids=["rows shuffled", "columns shuffled", "another softmax"],
)
def test_a_change_that_keeps_the_sum_is_large(write, width, dtype):
    torch.manual_seed(0)
    tensor = torch.rand(8000, width).mul(4).softmax(1).to(dtype)
    assert change_by(write, tensor) > 0.3


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3,), (100,), (61, 61), (1000, 1000)])
@pytest.mark.parametrize("offset", [0, 100])
def test_the_last_bit_is_rounding(dtype, shape, offset):
    torch.manual_seed(0)
    tensor = (torch.randn(shape, dtype=torch.float64) + offset).to(dtype)
    moved = tensor.double() * (1 + torch.finfo(dtype).eps * torch.randn(shape).sign().double())
    assert change_by(lambda x: x.copy_(moved), tensor) <= rounding_of(sums_of(tensor)) < noise_of(sums_of(tensor))


def test_nan_and_infinity_equal_themselves_and_hide_no_other_column():
    tensor = torch.tensor([math.nan, math.inf, -math.inf, 1.0])
    assert change_by(lambda _: None, tensor) == 0
    assert change_by(lambda x: x[3:].mul_(2), tensor) > 0.5
    assert change_by(lambda x: x[3:].fill_(math.nan), tensor) == math.inf


def sparse(values):
    return torch.sparse_coo_tensor(torch.tensor([[0, 1, 2], [1, 2, 0]]), values, (3, 3))


@pytest.mark.parametrize(
    "wrap",
    [
        sparse,
        lambda values: torch.view_as_complex(values[:2]).conj(),
        pytest.param(
            lambda values: torch.sparse_csr_tensor(torch.arange(4), torch.tensor([1, 2, 0]), values), marks=needs_torch2
        ),
        pytest.param(
            lambda values: torch.nested.nested_tensor_from_jagged(values[:, None], torch.tensor([0, 1, 3])),
            marks=pytest.mark.skipif(TORCH < (2, 4), reason="needs jagged tensors"),
        ),
    ],
    ids=["coo", "conjugate", "csr", "jagged"],
)
def test_a_tensor_made_of_others_is_read_through_them(wrap):
    values = torch.ones(3)
    assert change_by(lambda _: values.data[1].mul_(3), wrap(values)) > 0.3


@needs_torch2
def test_quantized_and_nested_tensors_are_read():
    quantized = torch.quantize_per_tensor(torch.ones(8), 0.1, 0, torch.qint8)
    assert change_by(lambda x: storage_of(x).fill_(3), quantized) == math.inf
    assert change_by(lambda x: x.mul_(2), torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])) > 0.3


def test_what_has_no_memory_is_not_read():
    freed = torch.ones(1000, 1000)
    storage_of(freed).resize_(0)
    with torch.no_grad():
        assert [sums_of(freed), sums_of(torch.ones(3, device="meta"))] == [None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("view", ["whole", "transposed", "columns"])
def test_no_temporary_is_nearly_as_large_as_the_tensor(dtype, view):
    tensor = VIEWS[view](torch.ones(100, 500, 20, dtype=dtype))
    with torch.no_grad(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        sums_of(tensor)
    largest = max(event.self_cpu_memory_usage for event in profile.function_events)
    assert 0 < largest < tensor.numel() * tensor.element_size() / 3
