"""The user code that random programs call: Functions, hooks, checkpoints, modules and optimizers."""

import ctypes
import itertools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.utils.checkpoint
from fuzz.features import TORCH
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef


def separate(values):
    return [nn.Parameter(half.clone()) for half in values.split(3)]


def flat_with_one_version(values):
    return [nn.Parameter(half) for half in values.split(3)]


def flat_with_own_versions(values):
    weights = separate(values)
    nn.utils.vector_to_parameters(values.flatten(), weights)
    return weights


class Part(nn.Module):
    """Runs a function as the forward of a module that owns the weights."""

    def __init__(self, w0, w1):
        super().__init__()
        self.w0, self.w1 = w0, w1

    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs)


class OtherPart(Part):
    """A module of a second class, so that a repair cannot depend on the class in which a fault first showed."""

    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs)


class DataSGD(torch.optim.Optimizer):
    """Steps through `.data`, which moves no version."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        if closure is not None:
            closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.add_(parameter.grad, alpha=-group["lr"])


class SavedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, grad):
        left, right = ctx.saved_tensors
        return grad * right, grad * left


class CtxProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.left, ctx.right = left, right
        return left * right

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.right, grad * ctx.left


class HalfSavedProduct(torch.autograd.Function):
    """Saves one operand, and keeps a transposed view of the other in a dict on ctx."""

    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left)
        with torch.enable_grad():
            ctx.state = {"transposed": right.t()}
        return left * right

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.state["transposed"].t(), grad * ctx.saved_tensors[0]


def gate_by_tensor_hook(tensor, gate):
    result = tensor + 0
    if result.requires_grad:
        result.register_hook(lambda grad: grad * gate.detach().cos())
    return result + 0


def gate_by_node_hook(tensor, gate):
    def hook(grads, _):
        return (None if grads[0] is None else grads[0] * gate.detach().cos(),)

    result = tensor.neg()
    if result.requires_grad:
        result.grad_fn.register_hook(hook)
    return result + 0


def halve_through_pointer(tensor):
    """Write to its first row as a kernel does, with an address and strides."""
    kind = ctypes.c_double if tensor.dtype == torch.float64 else ctypes.c_float
    address = tensor.data_ptr()
    for column in range(3):
        kind.from_address(address + column * tensor.stride(1) * tensor.element_size()).value *= 0.5


def counter(moves):
    return itertools.count() if moves else itertools.repeat(0)


def mask_number(number, like):
    return torch.rand(3, 3, generator=torch.Generator().manual_seed(number)).to(like)


class Activations:
    """Counts the tensors of a forward whose memory is still in use after it, without keeping any alive."""

    def __init__(self):
        self.counts = []
        self._storages = []

    def watch(self, *tensors):
        storages = (tensor.untyped_storage() if TORCH >= (2, 0) else tensor.storage() for tensor in tensors)
        self._storages = list(map(StorageWeakRef, storages))

    def count(self):
        time.sleep(0.02)  # A device's thread lets go of a backward's tensors just after it has returned.
        self.counts.append(sum(not storage.expired() for storage in self._storages))


def reentrant(function, *args):
    options = {"use_reentrant": True} if TORCH >= (1, 11) else {}
    return torch.utils.checkpoint.checkpoint(function, *args, **options)


def non_reentrant(function, *args, **kwargs):
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def selective(function, *args, **kwargs):
    def keep_products():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    return non_reentrant(function, *args, context_fn=keep_products, **kwargs)


class Recompute(torch.autograd.Function):
    """A checkpoint written by hand. It saves its first input, and keeps the others on ctx."""

    @staticmethod
    def forward(ctx, function, first, *others):
        ctx.save_for_backward(first)
        ctx.function, ctx.others = function, others
        return function(first, *others)

    @staticmethod
    def backward(ctx, grad):
        inputs = [
            value.detach().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value
            for value in (*ctx.saved_tensors, *ctx.others)
        ]
        with torch.enable_grad():
            ctx.function(*inputs).backward(grad)
        return (None, *(getattr(value, "grad", None) for value in inputs))


def under_identity_hooks(function, *args, **kwargs):
    with saved_tensors_hooks(lambda tensor: tensor.detach(), lambda packed: packed):
        return function(*args, **kwargs)


def under_cloning_hooks(function, *args, **kwargs):
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda packed: packed):
        return function(*args, **kwargs)


def under_offloading_hooks(function, *args, **kwargs):
    """Keep each saved tensor in a store on the host, and leave only its key in the graph.

    Like an offloader that copies on a side stream, it holds on to each tensor for a few more saves.
    """
    store, in_flight = [], deque(maxlen=2)

    def pack(tensor):
        in_flight.append(tensor)
        store.append(tensor.detach().to("cpu", copy=True))
        return len(store) - 1, tensor.device

    with saved_tensors_hooks(pack, lambda key: store[key[0]].to(key[1])):
        result = function(*args, **kwargs)
    in_flight.clear()
    return result


def under_save_on_cpu(function, *args, **kwargs):
    with save_on_cpu():
        return function(*args, **kwargs)


def on_worker(function, *args, **kwargs):
    grad_enabled = torch.is_grad_enabled()

    def work():
        with torch.set_grad_enabled(grad_enabled):
            return function(*args, **kwargs)

    # A new thread each time: its count of nodes orders the backward, and so decides the gradient's last bits.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def under_autocast(device, function, *args):
    with torch.autocast(device.type, dtype=torch.bfloat16):
        return function(*args).float()
