"""A device in host memory whose backward runs on the autograd engine's own threads, as a GPU's does.

It lacks sparse and nested tensors, generators of its own, LSTM and GRU on torch 2, and autocast on torch 1.
"""

import contextlib
import ctypes
import functools
import gc

import torch

from . import build
from .build import NoCompiler

__all__ = ["NoCompiler", "failing_allocations", "load", "memory_cap", "peak_bytes", "stream_waits"]


@functools.lru_cache(maxsize=None)
def load():
    """Build and register the device, and return it.

    Call this before the process's first backward, which is when the engine starts its threads. It cannot be undone,
    and torch 2 takes the device for its accelerator from then on, so tests of the CPU belong in another process.
    """
    native = _native()
    if build.TORCH_MAJOR < 2:
        from . import old_storage

        old_storage.install(native)
        return torch.device("ort", 0)
    from . import device_module

    torch.utils.rename_privateuse1_backend(device_module.NAME)
    torch._register_device_module(device_module.NAME, device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    return torch.device(device_module.NAME, 0)


@contextlib.contextmanager
def failing_allocations(message):
    """Inside, every request for the device's memory raises a RuntimeError with this message."""
    _native().fail_allocations(message.encode())
    try:
        yield
    finally:
        _native().fail_allocations(b"")


@contextlib.contextmanager
def memory_cap(room):
    """Inside, the device runs out of memory once `room` more bytes are in use than are now."""
    gc.collect()
    _native().cap_memory(ctypes.c_int64(_native().bytes_in_use() + room))
    try:
        yield
    finally:
        _native().cap_memory(ctypes.c_int64(2**63 - 1))


def peak_bytes(program):
    """Call `program`, and return the most memory that it held on the device at once."""
    gc.collect()
    before = _native().bytes_in_use()
    _native().take_peak()
    program()
    return _native().take_peak() - before


def stream_waits():
    """How often a stream has waited for another, or the host for a stream."""
    return _native().count_stream_waits()


@functools.lru_cache(maxsize=None)
def _native():
    return ctypes.PyDLL(str(build.library()))
