"""Torch refused a write to a leaf or to a special view, and that ended the run."""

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
from gradsafe_plugins.rules.refusals import Refusal, Suspect, refusal_in
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, listed
from gradsafe_plugins.source.named_values import function_in
from gradsafe_plugins.source.places import Place, is_own_frame, is_user_frame, line_of, source_of
from gradsafe_plugins.source.scopes import Scope

_OUT_OF_PLACE = "write out of place (`x = x * y` for `x *= y`, `inplace=False`)"
_MADE_BY_HOOK = "; a forward hook on {} calls `requires_grad_`, which makes a frozen module's output a leaf"
_WRITTEN_EARLIER = "its base or another view of its base has been modified"


class _Kind(NamedTuple):
    """One of torch's refusals."""

    pattern: str  # in its text
    fits: Callable[[Tensor], bool]
    telling: str  # a pattern for the names in a line that makes such a tensor
    what: str
    advice: str


def _is_view(tensor: Tensor) -> bool:
    return base_of(tensor) is not None


def _is_leaf(tensor: Tensor) -> bool:
    base = base_of(tensor)
    root = tensor if base is None or not base.requires_grad else base
    return root.requires_grad and root.is_leaf


_HOOK = _Kind(
    r"Output \d+ of BackwardHookFunction",
    _is_view,
    "$^",
    "a view that a full backward hook has put around a module's input or output",
    f"{_OUT_OF_PLACE}. Or hook the tensor instead of the module: `output.register_hook(...)` makes no view",
)
_LEAF = _Kind(
    r"a (view of a )?leaf Variable that requires grad is being used in an in-place operation",
    _is_leaf,
    "requires_grad|Parameter|Variable",
    "a leaf that requires grad, or a view of one",
    "if the write is part of the forward, write into a `.clone()` of it, which keeps the gradient. "
    "If it is an update or an initialisation, put it under `with torch.no_grad():`",
)
_FUNCTION = _Kind(
    r"is a view and .* inside a custom Function",
    _is_view,
    "apply",
    "an input, or a view of one, that an `autograd.Function` returned",
    f"{_OUT_OF_PLACE}, or have that Function return a `.clone()`",
)
_KINDS = (
    _HOOK,
    _LEAF,
    _Kind(
        r"is a view and .* function that returns multiple views",
        _is_view,
        "split|chunk|unbind",
        "one of several views that a single `split`, `chunk` or `unbind` returned",
        f"{_OUT_OF_PLACE}, or `.clone()` that part first. Slices and `narrow` may be written in place",
    ),
    _Kind(
        r"A view was created in (no_grad|inference) mode and",
        _is_view,
        "view|reshape|narrow|select",
        "a view that was made with grad switched off",
        "make the view and the write in the same mode: both under `no_grad` if the write needs no gradient, "
        "and otherwise both outside it",
    ),
    _FUNCTION,
    _Kind(
        r"Inplace update to inference tensor outside InferenceMode",
        Tensor.is_inference,
        ".",
        "a tensor that was made under `torch.inference_mode()`",
        "make it under `torch.no_grad()` instead, or replace it with a `.clone()` after the inference block",
    ),
)


class InplaceRefused(Rule):
    """Explains the error from its traceback. It does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        for kind in _KINDS:
            refusal = refusal_in(error, kind.pattern)
            if refusal is not None:
                return [self._fault(refusal, kind)]
        return ()

    def _fault(self, refusal: Refusal, kind: _Kind) -> Fault:
        suspect = refusal.suspect(kind.fits, kind.telling)
        subject, origin = suspect.called("the tensor"), suspect.origin
        message = f"autograd refused this write, because {subject} is {kind.what}"
        if _WRITTEN_EARLIER in refusal.text:
            message = f"autograd refused this line: {subject} is {kind.what}, and its memory has been written since"
        if kind is _HOOK and (hooks := _backward_hooks(refusal)):
            message += f"; there is such a hook on {self._names(hooks)}"
            origin = _definition(hooks[0][1]) or origin
        elif kind is _LEAF and _may_come_from_a_hook(suspect) and (hooks := _leaf_making_hooks()):
            message += _MADE_BY_HOOK.format(self._names(hooks))
        elif kind is _FUNCTION and (library := _writing_library(refusal)) and (returned := _return_of(refusal)):
            advice = "return a `.clone()` of it, or a tensor that is no view"
            message = f"this line returns a view from an `autograd.Function`, and {library} then writes to it in place"
            return Fault(self, returned, message, advice, stops=True, stock_raises=True)
        return Fault(self, refusal.place, message, kind.advice, stops=True, stock_raises=True, origin=origin)

    def _names(self, hooks: list[tuple[nn.Module, Any]]) -> str:
        return listed(list(dict.fromkeys(self.loop.wiring.name_of(module) for module, _ in hooks)))


def _writing_library(refusal: Refusal) -> str:
    """Return the package that made the write, unless that is the program, or torch on the program's behalf."""
    frames = ((frame, str(frame.f_globals.get("__name__")).partition(".")[0]) for frame, _ in refusal.passed)
    frame, package = next((item for item in frames if item[1] != "torch" and not is_own_frame(item[0])), (None, ""))
    return package if frame and (not is_user_frame(frame) or is_installed(frame.f_code.co_filename)) else ""


def _return_of(refusal: Refusal) -> Place | None:
    """Return the line at which the Function that torch's text names returns, or its first line if several may."""
    named = re.search(r"Output \d+ of (\w+?)(Backward)? is", refusal.text)
    kinds = (kind for kind in family(Function) if named and kind.__name__ == named[1])
    forwards = {
        function.__code__: function for function, _ in (function_in(kind.forward) for kind in kinds) if function
    }
    if len(forwards) != 1:
        return None
    scope = Scope.of_call(forwards.popitem()[1], None, [])
    returns = [item for item in scope.statements if isinstance(item.node, ast.Return)]
    lines = [item.node.lineno for item in returns if scope.has_run(item, None) is not False]
    return [(scope.code, lines[0] if len(lines) == 1 else scope.code.co_firstlineno)], None


def _may_come_from_a_hook(suspect: Suspect) -> bool:
    line = line_of(suspect.origin)
    is_explained = line is not None and re.search(_LEAF.telling, source_of(*line))
    return suspect.tensor is not None and not isinstance(suspect.tensor, nn.Parameter) and not is_explained


def _backward_hooks(refusal: Refusal) -> list[tuple[nn.Module, Any]]:
    """Those of a running module, or else of its children, say more than the rest."""
    running = refusal.modules
    near = [running, *(children_of(module).values() for module in running), instances_of(nn.Module)]
    hooked = (
        [(module, hook) for module in modules if module is not None for hook in full_backward_hooks_of(module)]
        for modules in near
    )
    return next(filter(None, hooked), [])


def _leaf_making_hooks() -> list[tuple[nn.Module, Any]]:
    hooks = ((module, hook) for module in instances_of(nn.Module) for hook in forward_hooks_of(module))
    return [(module, hook) for module, hook in hooks if "requires_grad_" in getattr(_code_of(hook), "co_names", ())]


def _code_of(hook: Any) -> Any:
    return getattr(function_behind(hook), "__code__", None)


def _definition(hook: Any) -> Place | None:
    code = _code_of(hook)
    return None if code is None else ([(code, code.co_firstlineno)], None)
