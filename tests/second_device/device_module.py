"""`torch.hostdev`: what torch 2 asks of a backend in Python, as it asks `torch.cuda`."""

import torch

NAME = "hostdev"

Stream, Event = torch.Stream, torch.Event
_initialized = True


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 2


def current_device():
    return torch.accelerator.current_device_index()


def device(which):
    return torch.accelerator.device_index(which if isinstance(which, int) else torch.device(which).index)


def current_stream(device=None):
    return torch.accelerator.current_stream(device)


def synchronize(device=None):
    torch.accelerator.synchronize(device)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# The CPU's kernels draw from the CPU's generator, which torch seeds itself.
def manual_seed_all(seed):
    pass


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def _is_in_bad_fork():
    return False
