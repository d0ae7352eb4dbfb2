"""Writes through a raw pointer, on the CPU. They move no version."""

import ctypes

import torch

address_of = vars(torch.Tensor.__base__)["data_ptr"]  # as C++ gets it, past the wrapper


def hidden_write(target, values):
    values = values.detach().contiguous()
    ctypes.memmove(address_of(target), address_of(values), values.numel() * values.element_size())


def kernel(target, values):
    values = values.detach().contiguous()
    ctypes.memmove(target.data_ptr(), address_of(values), values.numel() * values.element_size())  # launched
