"""The second device is like a GPU in its threads, and like the CPU in its results."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from support import TORCH, needs_torch2
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import second_device

needs_torch1 = pytest.mark.skipif(TORCH >= (2, 0), reason="torch 2 has storages of its own for any device")


def test_a_gradient_hook_runs_on_a_thread_of_the_engine(host_device):
    threads = []
    for place in ("cpu", host_device, torch.device(host_device.type, 1)):
        y = torch.ones(2, device=place, requires_grad=True).exp()
        y.register_hook(lambda grad: threads.append(threading.current_thread()))
        y.sum().backward()
    assert threads[0] is threading.current_thread() and len(set(threads)) == 3
    assert all(isinstance(thread, threading._DummyThread) for thread in threads[1:])


LAYERS = {
    "convolution": lambda: nn.Conv2d(4, 6, 3, padding=1),
    "strided convolution": lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=1, dilation=(2, 1), groups=2),
    "transposed convolution": lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    "1d convolution": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, stride=2)),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "layer norm": lambda: nn.LayerNorm(8),
    "pooling": lambda: nn.MaxPool2d(2),
    "attention": lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_gradients_and_buffers_are_the_cpus(name, host_device):
    torch.manual_seed(0)
    original, batch = LAYERS[name]().double(), torch.randn(2, 4, 8, 8, dtype=torch.double)

    def results(place):
        layer, x = copy.deepcopy(original).to(place), batch.clone().to(place).requires_grad_()
        y = layer(x)
        return [
            each.cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]), *layer.buffers())
        ]

    torch.testing.assert_close(results(host_device), results("cpu"))


def test_a_write_reaches_every_view_and_moves_the_version_once(host_device):
    whole = torch.zeros(2, 3, device=host_device)
    column = whole.t()[1]
    column.add_(1)
    whole.data.mul_(2)
    assert (whole.cpu().tolist(), column.cpu().tolist(), whole._version) == ([[0, 2, 0]] * 2, [2, 2], 1)


def test_an_output_grows_to_fit(host_device):
    out = torch.empty(0, device=host_device)
    torch.cat([torch.ones(2, device=host_device)] * 2, out=out)
    assert out.cpu().tolist() == [1] * 4


def test_a_tensor_left_on_the_cpu_is_refused(host_device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=host_device) + torch.ones(2)


def test_allocations_fail_on_request(host_device):
    x = torch.ones(2, device=host_device)
    with second_device.failing_allocations("planted"), pytest.raises(RuntimeError, match="planted"):
        x.clone()
    assert x.clone().sum().item() == 2


def test_memory_is_counted_and_can_be_capped(host_device):
    def allocate(count):
        return [torch.empty(256, device=host_device) for _ in range(count)]

    assert second_device.peak_bytes(lambda: allocate(3)) == 3 * 1024
    with second_device.memory_cap(2 * 1024):
        allocate(2)
        with pytest.raises(RuntimeError, match="out of memory"):
            allocate(3)
    assert len(allocate(3)) == 3


@needs_torch2
def test_autocast_lowers_the_precision(host_device):
    x = torch.ones(2, 2, device=host_device)
    with torch.autocast(host_device.type, torch.bfloat16):
        assert (F.linear(x, x).dtype, x.exp().dtype) == (torch.bfloat16, torch.float32)


@needs_torch2
def test_only_a_wait_for_another_stream_is_counted(host_device):
    main, side, before = torch.accelerator.current_stream(), torch.Stream(host_device), second_device.stream_waits()
    main.wait_event(main.record_event())
    with side:
        event = torch.accelerator.current_stream().record_event()
    main.wait_event(event)
    assert second_device.stream_waits() == before + 1


def test_a_tensor_can_be_laid_over_a_storage(host_device):
    storage = torch.arange(4.0, device=host_device)[2:].storage()
    assert (storage.size(), len(storage), storage.element_size()) == (4, 4, 4)
    torch.empty(0, device=host_device).set_(storage, 1, (2,), (2,)).zero_()
    assert torch.empty(0, device=host_device).set_(storage).cpu().tolist() == [0, 0, 2, 0]


@needs_torch1
def test_a_weak_reference_lasts_as_long_as_the_storage(host_device):
    x = torch.ones(3, device=host_device)
    kind, identity, weak = type(x.storage()), x.storage()._cdata, StorageWeakRef(x.storage())
    revived = kind._new_with_weak_ptr(weak.cdata)
    del x
    assert (revived._cdata, len(revived), weak.expired()) == (identity, 3, False)
    del revived
    assert weak.expired() and kind._new_with_weak_ptr(weak.cdata) is None
