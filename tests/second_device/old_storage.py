"""Storages of the device on torch 1, which has Python classes only for those of the CPU and CUDA."""

import ctypes

import torch


class Storage:
    """Owns one reference to a StorageImpl, and answers as torch's storages do. Each dtype has a subclass."""

    native = dtype = itemsize = None

    def __init__(self, pointer):
        self._cdata = pointer

    def __del__(self):
        self.native.storage_release(self._cdata)

    @property
    def device(self):
        return torch.device("ort", self.native.storage_device(self._cdata) or 0)

    def element_size(self):
        return self.itemsize

    def size(self):
        return (self.native.storage_bytes(self._cdata) or 0) // self.element_size()

    __len__ = size

    def data_ptr(self):
        return self.native.storage_data(self._cdata) or 0

    def resize_(self, size):
        self.native.storage_resize(self._cdata, size * self.element_size())
        return self

    def _weak_ref(self):
        return self.native.storage_weak(self._cdata)

    @classmethod
    def _new_with_weak_ptr(cls, pointer):
        strong = cls.native.storage_from_weak(pointer)
        return cls(strong) if strong else None


_CLASSES = {
    kind().dtype: type(kind.__name__, (Storage,), {"dtype": kind().dtype, "itemsize": kind().element_size()})
    for kind in torch._storage_classes
    if kind.__module__ == "torch"
}


def _storage(tensor):
    if tensor.device.type != "ort":
        return torch._C._TensorBase.storage(tensor)
    return _CLASSES[tensor.dtype](Storage.native.storage_of(tensor._cdata))


def _set(tensor, *args, **kwargs):
    """Torch's argument parser refuses our storages, so it is given a tensor over one."""
    if not args or not isinstance(args[0], Storage):
        return torch._C._TensorBase.set_(tensor, *args, **kwargs)
    source = torch.empty(0, dtype=tensor.dtype, device=args[0].device)
    Storage.native.storage_fill_tensor(args[0]._cdata, source._cdata)
    return torch._C._TensorBase.set_(tensor, _window(source, *args[1:], **kwargs))


def _window(whole, storage_offset=0, size=None, stride=None):
    if size is None:
        return whole
    return whole.as_strided(size, stride or torch.empty(size, device="meta").stride(), storage_offset)


def install(native):
    """Make `Tensor.storage` and `Tensor.set_` work on the device."""
    for name in ("of", "from_weak", "release", "weak", "bytes", "data", "device", "resize", "fill_tensor"):
        function = getattr(native, f"storage_{name}")
        # Every argument and result is one machine word; ctypes gives None for a zero.
        function.argtypes = [ctypes.c_void_p] * (2 if name in ("resize", "fill_tensor") else 1)
        function.restype = ctypes.c_void_p
    Storage.native = native
    torch._storage_classes.update(_CLASSES.values())
    torch.Tensor.storage, torch.Tensor.set_ = _storage, _set
