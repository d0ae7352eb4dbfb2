"""After the window, a correct program takes no more of a device's memory than it does bare, and never waits for it."""

import contextlib
import copy
import gc

import pytest
import second_device
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import checked, close, identical, non_reentrant, outcomes, rules
from support import TORCH
from torch import nn

pytestmark = pytest.mark.skipif(TORCH < (2, 5), reason="these programs need torch 2.5")
WIDTH, ROWS, WINDOW = 64, 1024, 3
READS_A_VALUE = {"aten::equal", "aten::is_nonzero", "aten::item", "aten::_local_scalar_dense"}


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(8))
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x, call=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = call(lambda x, layer=layer: layer(x) * self.scale, x)
        return x


def plain(net):
    return net


def compiled(net):
    return torch.compile(net, backend="aot_eager")


def offloaded_activations(net):
    def forward(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.cpu(), lambda saved: saved.to(x.device)):
            return net(x)

    return forward


def offloaded_weights(net):
    """As Accelerate's hooks do, each call makes a new Parameter on the device, and drops it."""
    stored, device = torch.eye(WIDTH).repeat(1, 16), net.scale.device

    def frozen(layer, x):
        return (layer(x) @ nn.Parameter(stored.to(device), requires_grad=False))[:, :WIDTH].clone()

    return lambda x: net(x, lambda layer, x: non_reentrant(lambda x: frozen(layer, x), x))


def moving_teacher(net):
    teacher, bank = copy.deepcopy(net).requires_grad_(False), torch.zeros(16 * ROWS, WIDTH, device=net.scale.device)

    def forward(x):
        output = net(x, non_reentrant) - teacher(x)
        with torch.no_grad():
            bank[:64] = output[:64]
            for slow, fast in zip(teacher.parameters(), net.parameters()):
                slow.lerp_(fast, 0.1)
        return output

    return forward


def two_views(net):
    """DDP broadcasts the buffers before the second forward, while the first one's checkpoints hold them."""
    wrapper = nn.parallel.DistributedDataParallel(net) if net.scale.is_cuda else net

    def forward(x):
        first = wrapper(x, non_reentrant)
        return first * wrapper(x + 1, non_reentrant)

    return forward


def attention(net):
    def forward(x):
        heads = net(x).view(4, 2, -1, WIDTH).to(torch.bfloat16 if x.is_cuda else x.dtype)
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True).float()

    return forward


PROGRAMS = [plain, compiled, offloaded_activations, offloaded_weights, moving_teacher, two_views, attention]


@pytest.fixture
def iteration_of(accelerator_device, tmp_path, monkeypatch):
    def iteration_of(program):
        torch.compiler.reset()
        torch.manual_seed(0)
        net, batch = Deep().to(accelerator_device), torch.randn(ROWS, WIDTH).to(accelerator_device)
        forward, optimizer = program(net), torch.optim.SGD(net.parameters(), lr=0.01)

        def iteration():
            forward(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return iteration

    if accelerator_device.type == "cuda":
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield iteration_of
    torch.compiler.reset()
    if dist.is_initialized():
        dist.destroy_process_group()


def peak_bytes(program, device):
    if device.type != "cuda":
        return second_device.peak_bytes(program)
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    program()
    return torch.cuda.max_memory_allocated(device) - before


@pytest.mark.parametrize("program", PROGRAMS)
def test_peak_memory_is_that_of_a_bare_run(program, iteration_of, accelerator_device):
    def peaks():
        iteration = iteration_of(program)
        return [peak_bytes(iteration, accelerator_device) for _ in range(2 * WINDOW + 1)]

    (got, report), bare = checked(peaks, check_iters=WINDOW), peaks()
    assert rules(report) == []
    assert 0 < max(got[WINDOW + 1 :]) <= max(bare[WINDOW + 1 :])
    assert got[1] < bare[1] + ROWS * WIDTH * 4  # in the window the checksums take less than one activation


@contextlib.contextmanager
def counting_waits(device):
    """The list gets the number of times that the host read a value or waited for the device."""
    found, before = [], 0 if device.type == "cuda" else second_device.stream_waits()
    with torch.profiler.profile() as profile:
        yield found
    waits = READS_A_VALUE | {"cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize"}
    found.append(sum(event.name in waits for event in profile.events()))
    found.append(0 if device.type == "cuda" else second_device.stream_waits() - before)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_host_waits_no_more_often_than_in_a_bare_run(program, iteration_of, accelerator_device):
    def waits():
        iteration, counts = iteration_of(program), []
        for _ in range(2 * WINDOW + 1):
            with counting_waits(accelerator_device) as found:
                iteration()
            counts.append(sum(found))
        return counts

    (got, _), bare = checked(waits, check_iters=WINDOW), waits()
    assert got[WINDOW + 1 :] == bare[WINDOW + 1 :]
    assert got[1] > bare[1]  # the window compares its checksums, so the count can see a wait


KERNELS = ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_attention_kernel_is_left_alone_and_repaired(kernel, accelerator_device):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if accelerator_device.type != "cuda" and kernel != "MATH":
        pytest.skip(f"torch {torch.__version__} sees no CUDA device")

    def gradients(overwrites):
        torch.manual_seed(0)
        found = []
        for _ in range(4):
            query, value = torch.randn(2, 2, 2, 32, 64).to(accelerator_device, torch.bfloat16).unbind()
            weight = torch.ones_like(query, requires_grad=True)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                output = F.scaled_dot_product_attention(query * weight, query.sin(), value, is_causal=True)
            output = output.tanh() if kernel == "MATH" else output  # which saves no result of its own
            found += torch.autograd.grad((output.mul_(2) if overwrites else output * 2).float().sum(), weight)
        return [gradient.float() for gradient in found]

    expected = gradients(False)
    (untouched, clean), (repaired, report) = (checked(gradients, it, check_iters=2) for it in (False, True))
    assert identical(untouched, expected) and (rules(clean), clean.blind_spots) == ([], [])
    assert close(repaired, expected) and outcomes(report) == [("saved-tensor-mutated", "repaired")]
