"""Finds the C++ extensions whose functions take tensors. Python cannot see what they write."""

from __future__ import annotations

from types import BuiltinFunctionType, ModuleType

from gradsafe_plugins._python.heap import attributes_of, instances_of

_TENSOR_IN_SIGNATURE = (": torch.Tensor", ": at::Tensor")  # as pybind11 documents an argument


def loaded_extension() -> str:
    """Return the name of a loaded C++ extension that takes tensors, and so may write to them unseen, or ""."""
    for namespace in map(attributes_of, instances_of(ModuleType)):  # some are not in `sys.modules`
        name = str(namespace.get("__name__"))
        if str(namespace.get("__file__")).endswith((".so", ".pyd")) and not name.startswith(("torch.", "functorch.")):
            functions = (value for value in list(namespace.values()) if type(value) is BuiltinFunctionType)
            if any(words in (it.__doc__ or "") for it in functions for words in _TENSOR_IN_SIGNATURE):
                return name
    return ""
