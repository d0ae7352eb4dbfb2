"""This module shows saved/ which tensors a recomputation uses, including those that autograd does not save."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.tensors import storage_key, without_overrides

CAN_SEE_USES = RELEASE >= (2, 0)
_MODE: Any = find("torch.overrides", "TorchFunctionMode") or object


class Uses(_MODE):  # type: ignore[misc]
    """This mode calls `on_use` with a tensor whose storage `is_wanted`, once a result that requires grad depends on it.

    With `any_read`, any result counts, whether or not it requires grad.
    """

    def __init__(
        self, is_wanted: Callable[[int], bool], on_use: Callable[[Tensor], None], any_read: bool = False
    ) -> None:
        super().__init__()
        self._is_wanted, self._on_use, self._any_read = is_wanted, on_use, any_read
        # By the key of a result's storage: that result, and the wanted tensors that it was computed from.
        self._sources: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), ...
        try:
            result = function(*args, **(kwargs or {}))
            return result
        finally:  # a recomputation ends by raising at its last save
            reads_values = not name.endswith("_like") and not name.startswith(("new_", "__get__"))
            if reads_values and (result is ... or isinstance(result, Tensor)):
                # `x.type_as(y)` and `x.to(y)` read no value of y.
                given = args[:1] if name.endswith("_as") or name == "to" else (*args, *(kwargs or {}).values())
                with without_overrides():
                    self._follow([item for it in given for item in (it if type(it) in (list, tuple) else [it])], result)

    def _follow(self, inputs: list[Any], result: Any) -> None:
        target, is_in_graph = (0, True) if result is ... else (storage_key(result), result.requires_grad)
        is_in_graph = is_in_graph or self._any_read
        keys = [(storage_key(item), item) for item in inputs if isinstance(item, Tensor)]
        # A view reads nothing, and a write in place does not read its target for the graph.
        sources = [item for key, item in keys if self._is_wanted(key) and key != target]
        sources += [item for key, _ in keys if key in self._sources for item in self._sources[key][1]]
        if sources and not is_in_graph:
            self._sources[target] = result, list({id(item): item for item in sources}.values())
        for source in sources if is_in_graph else ():
            self._on_use(source)
