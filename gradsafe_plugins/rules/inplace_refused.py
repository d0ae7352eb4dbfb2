"""The rule `inplace-refused` explains the errors that autograd raises for a write to a leaf or to a special view."""

from __future__ import annotations

import ast
import re
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn
from torch.autograd import Function

from gradsafe_plugins._python.heap import family, instances_of
from gradsafe_plugins._torch.hooks import function_behind
from gradsafe_plugins._torch.modules import children_of, forward_hooks_of, full_backward_hooks_of
from gradsafe_plugins._torch.tensors import base_of
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, listed
from gradsafe_plugins.rules.torch_errors import RaisedFault, TorchError, find_error
from gradsafe_plugins.source.named_values import function_in
from gradsafe_plugins.source.places import Place, is_own_frame, is_user_frame, line_of, source_of
from gradsafe_plugins.source.scopes import Scope

_OUT_OF_PLACE = "use the out-of-place form (`x = x * y` for `x *= y`, or `inplace=False`)"
_MADE_BY_HOOK = "; a forward hook on {} calls `requires_grad_`, which makes a frozen module's output a leaf"


def _is_view(tensor: Tensor) -> bool:
    return base_of(tensor) is not None


def _is_leaf(tensor: Tensor) -> bool:
    base = base_of(tensor)
    root = tensor if base is None or not base.requires_grad else base
    return root.requires_grad and root.is_leaf


class _Kind(NamedTuple):
    """This describes one kind of tensor that autograd refuses to write to."""

    pattern: str  # a regular expression for PyTorch's error
    made_by: str  # a regular expression for the names in a line that makes such a tensor
    description: str
    advice: str
    fits: Callable[[Tensor], bool] = _is_view  # tells whether a tensor is of this kind


_HOOK = _Kind(
    r"Output \d+ of BackwardHookFunction",
    "$^",
    "a view that a full backward hook has put around a module's input or output",
    f"{_OUT_OF_PLACE}. Or hook the tensor instead of the module: `output.register_hook(...)` makes no view",
)
_LEAF = _Kind(
    r"a (view of a )?leaf Variable that requires grad is being used in an in-place operation",
    "requires_grad|Parameter|Variable",
    "a leaf that requires grad, or a view of one",
    "if the write is part of the forward, write into a `.clone()` of the tensor, which keeps the gradient. "
    "If it is an update or an initialisation, put it under `with torch.no_grad():`",
    _is_leaf,
)
_SPLIT = _Kind(
    r"is a view and .* function that returns multiple views",
    "split|chunk|unbind",
    "one of several views that a single `split`, `chunk` or `unbind` returned",
    f"{_OUT_OF_PLACE}, or `.clone()` that part first. Slices and `narrow` may be written in place",
)
_NO_GRAD = _Kind(
    r"A view was created in (no_grad|inference) mode and",
    "view|reshape|narrow|select",
    "a view that was made with gradients disabled",
    "make both the view and the write under `no_grad` if the write needs no gradient, and otherwise both outside it",
)
_FUNCTION = _Kind(
    r"is a view and .* inside a custom Function",
    "apply",
    "an input, or a view of one, that an `autograd.Function` returned",
    f"{_OUT_OF_PLACE}, or have that Function return a `.clone()`",
)
_INFERENCE = _Kind(
    r"Inplace update to inference tensor outside InferenceMode",
    ".",
    "a tensor that was made under `torch.inference_mode()`",
    "make it under `torch.no_grad()` instead, or replace it with a `.clone()` after the inference block",
    Tensor.is_inference,
)


class InplaceRefused(Rule):
    """This rule reads the error's traceback, and does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        for kind in (_HOOK, _LEAF, _SPLIT, _NO_GRAD, _FUNCTION, _INFERENCE):
            if raised := find_error(error, kind.pattern):
                return [self._fault(raised, kind)]
        return ()

    def _fault(self, raised: TorchError, kind: _Kind) -> Fault:
        name, tensor, origin = raised.find_tensor(kind.fits, kind.made_by)
        cause = f"{name or 'the tensor'} is {kind.description}"
        message = f"autograd refused this write, because {cause}"
        if "its base or another view of its base has been modified" in raised.text:
            message = f"autograd refused this line: {cause}, and its memory has been written since"
        if kind is _HOOK and (hooks := _backward_hooks(raised.modules)):
            message += f"; there is such a hook on {self._names([module for module, _ in hooks])}"
            origin = ([(code, code.co_firstlineno)], None) if (code := _code_of(hooks[0][1])) else origin
        elif kind is _LEAF and (modules := _modules_that_make_leaves(tensor, origin)):
            message += _MADE_BY_HOOK.format(self._names(modules))
        elif kind is _FUNCTION and (library := _writing_library(raised)) and (returned := _return_line(raised)):
            message = f"this line returns a view from an `autograd.Function`, and {library} then writes to it in place"
            return RaisedFault(self, returned, message, "return a `.clone()` of it, or a tensor that is not a view")
        return RaisedFault(self, raised.place, message, kind.advice, origin=origin)

    def _names(self, modules: list[nn.Module]) -> str:
        return listed(list(dict.fromkeys(map(self.loop.wiring.name_of, modules))))


def _writing_library(raised: TorchError) -> str:
    """Return the package that made the write, unless that is the program, or torch on the program's behalf."""
    frames = ((frame, str(frame.f_globals.get("__name__")).partition(".")[0]) for frame, _ in raised.frames)
    frame, package = next((item for item in frames if item[1] != "torch" and not is_own_frame(item[0])), (None, ""))
    return package if frame and (not is_user_frame(frame) or is_installed(frame.f_code.co_filename)) else ""


def _return_line(raised: TorchError) -> Place | None:
    """Return the line at which the Function that the error names returns, or its first line if several may."""
    named = re.search(r"Output \d+ of (\w+?)(Backward)? is", raised.text)
    found = (function_in(kind.forward) for kind in family(Function) if named and kind.__name__ == named[1])
    forwards = {function.__code__: function for function, _ in found if function}
    if len(forwards) != 1:
        return None
    scope = Scope.of_call(forwards.popitem()[1], None, [])
    returns = [item for item in scope.statements if isinstance(item.node, ast.Return)]
    lines = [item.node.lineno for item in returns if scope.has_run(item, None) is not False]
    return [(scope.code, lines[0] if len(lines) == 1 else scope.code.co_firstlineno)], None


def _backward_hooks(running: list[nn.Module]) -> list[tuple[nn.Module, Any]]:
    """Return the full backward hooks of the running modules, or else of their children, or else of any module."""
    for modules in [running, *(children_of(module).values() for module in running), instances_of(nn.Module)]:
        if hooks := [(it, hook) for it in modules if it is not None for hook in full_backward_hooks_of(it)]:
            return hooks
    return []


def _modules_that_make_leaves(tensor: Tensor | None, origin: Place | None) -> list[nn.Module]:
    """Return the modules with a forward hook that calls `requires_grad_`, unless something else explains the leaf."""
    line = line_of(origin)
    if tensor is None or isinstance(tensor, nn.Parameter) or (line and re.search(_LEAF.made_by, source_of(*line))):
        return []
    hooks = ((module, hook) for module in instances_of(nn.Module) for hook in forward_hooks_of(module))
    return [module for module, hook in hooks if "requires_grad_" in getattr(_code_of(hook), "co_names", ())]


def _code_of(hook: Any) -> Any:
    return getattr(function_behind(hook), "__code__", None)
