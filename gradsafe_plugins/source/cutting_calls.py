"""This module lists, for graph_cuts.py, the expressions and blocks whose result has no graph."""

from __future__ import annotations

import ast
import enum
from types import ModuleType

from gradsafe_plugins.source.scopes import Expression, Keys
from gradsafe_plugins.source.syntax import arguments_in, dotted, last_name


class Cause(enum.Enum):
    """A cause says why a graph ends."""

    DETACH = enum.auto()
    DATA_WRITE = enum.auto()
    NUMBER = enum.auto()
    NEW_TENSOR = enum.auto()
    NUMPY = enum.auto()
    DISCRETE = enum.auto()
    SAMPLE = enum.auto()
    GRADIENT = enum.auto()
    COPY = enum.auto()
    NO_GRAD = enum.auto()
    FROZEN = enum.auto()
    CONSTANT = enum.auto()
    UNSEEN = enum.auto()  # the value has no graph, and the source does not show why


_CALLS = {
    Cause.DETACH: "detach detach_ state_dict",
    Cause.NUMBER: "item tolist",
    Cause.NEW_TENSOR: "tensor new_tensor Tensor FloatTensor DoubleTensor Variable Parameter",
    Cause.NUMPY: "numpy",
    Cause.DISCRETE: "argmax argmin argsort nonzero count_nonzero bucketize searchsorted long int bool byte LongTensor "
    "eq ne gt ge lt le equal isclose",
    Cause.SAMPLE: "sample multinomial",
    Cause.COPY: "deepcopy",
}
_CAUSES = {name: cause for cause, names in _CALLS.items() for name in names.split()}
_ATTRIBUTES = {"data": Cause.DETACH, "grad": Cause.GRADIENT}
_WITH_INDICES = frozenset({"max", "min", "topk", "sort", "median", "mode", "kthvalue"})
_INTEGERS = frozenset({"long", "int", "int64", "int32", "uint8", "bool", "LongTensor", "IntTensor"})
_PACKAGES = {"math": Cause.NUMBER, **dict.fromkeys(("numpy", "scipy", "sklearn", "skimage", "cv2"), Cause.NUMPY)}
_METADATA = frozenset({"shape", "size", "device", "dtype", "ndim", "dim", "numel", "len", "range", "isinstance"})
_FILLED = frozenset({"new_zeros", "new_ones", "new_full", "new_empty"})


def keeps_only_metadata(node: ast.AST) -> bool:
    """Return whether an expression uses only a tensor's shape, dtype or device, and not its values."""
    name = last_name(node) if isinstance(node, (ast.Call, ast.Attribute)) else ""
    return name in _METADATA or name in _FILLED or (isinstance(node, ast.Call) and name.endswith("_like"))


def makes_zeros(node: ast.AST) -> bool:
    """Return whether an expression makes a single zero, as `torch.tensor(0.0)` and `torch.zeros(1)` do."""
    first = node.args[0] if isinstance(node, ast.Call) and node.args else None
    values = [getattr(part, "value", None) for part in getattr(first, "elts", [first])]
    if first is not None and last_name(node) in ("zeros", "new_zeros"):
        return values in ([], [1]) and len(getattr(node, "args", ())) == 1
    if last_name(node) == "zeros_like":
        return "loss" in dotted(first or node)
    return values == [0] and _CAUSES.get(last_name(node)) is Cause.NEW_TENSOR


def cause_of(at: Expression, keys: Keys) -> Cause | None:
    """Return why this expression, or the part of it that the keys select, has no graph whatever it is given."""
    node, name = at.node, last_name(at.node)
    if isinstance(node, ast.Compare):
        return Cause.DISCRETE
    if isinstance(node, ast.Attribute):
        return _ATTRIBUTES.get(name)
    if not isinstance(node, ast.Call):
        return None
    if isinstance(node.func, ast.Name) and name in ("float", "int"):
        return Cause.NUMBER
    if name == "grad":
        flags = [at.at(keyword.value).truth() for keyword in node.keywords if keyword.arg in ("create_graph", None)]
        return Cause.GRADIENT if len(node.args) < 5 and all(flag is False for flag in flags) else None
    given = (dotted(part).rpartition(".")[2] for part in arguments_in(node))
    is_cast = name in ("to", "type") and not _INTEGERS.isdisjoint(given)
    if is_cast or (name in _WITH_INDICES and keys[:1] in ((1,), ("indices",))):
        return Cause.DISCRETE
    package = at.scope.latest(dotted(node.func).partition(".")[0])
    home = vars(package).get("__name__") if type(package) is ModuleType else None
    return _PACKAGES.get(str(home).partition(".")[0]) or _CAUSES.get(name)


def grad_switch(at: Expression) -> tuple[Expression, bool] | None:
    """Return the block or decorator that may have switched grad off at this statement, and whether it surely did."""
    blocks = [item.context_expr for node, _ in at.statement.blocks for item in getattr(node, "items", ())]
    for node in reversed([*at.statement.decorators, *blocks]):
        is_off = switches_grad_off(at.at(node))
        if is_off is not False:
            return at.at(node), bool(is_off)
        if last_name(node) in ("enable_grad", "set_grad_enabled"):
            break
    return None


def switches_grad_off(at: Expression) -> bool | None:
    """Return whether this expression switches grad off, or None if that depends on an unknown value."""
    node, name = at.node, last_name(at.node)
    if name not in ("no_grad", "inference_mode", "set_grad_enabled"):
        return False
    given = arguments_in(node)
    flag = at.at(given[0]).truth() if given else True
    return None if flag is None else flag != (name == "set_grad_enabled")
