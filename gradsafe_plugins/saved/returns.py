"""Follows what is returned inside a Function's forward or backward, since a forward there saves nothing.

It uses Python's profiler hook, because a hook on modules or a function mode would change what PyTorch runs.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from types import CodeType, FrameType
from typing import Any

from gradsafe_plugins._torch.modules import MODULE_CALL
from gradsafe_plugins._torch.sums import sums_of
from gradsafe_plugins._torch.tensors import storage_key
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.saved.kept_tensors import tensors_among
from gradsafe_plugins.saved.records import Checksum
from gradsafe_plugins.source.places import SAVE_DEPTH, here


class _Thread(threading.local):
    following: tuple[Returns, ...] = ()


_thread = _Thread()


class Returns:
    """The outputs of the modules that ran, and of the functions that `code` called itself."""

    def __init__(self, code: CodeType | None) -> None:
        self.outputs: dict[tuple[int, int], Checksum] = {}  # by the module's id and the number of its call
        self.calls: Counter[int] = Counter()  # by the module's id
        self.callees: dict[int, object] = {}  # by the key of a storage: what returned it to `code`
        self.code = code
        if sys.getprofile() in (None, _on_event):  # a profiler keeps its place
            _thread.following += (self,)
            sys.setprofile(_on_event)

    def stop(self) -> None:
        _thread.following = tuple(returns for returns in _thread.following if returns is not self)
        if not _thread.following and sys.getprofile() is _on_event:
            sys.setprofile(None)


def _on_event(frame: FrameType, event: str, result: Any) -> None:
    if event != "return" or result is None:
        return
    is_module, caller = frame.f_code is MODULE_CALL, frame.f_back
    for returns in _thread.following:
        if caller is not None and caller.f_code is returns.code:
            callee = frame.f_code, type(frame.f_locals.get("self"))
            returns.callees.update((storage_key(tensor), callee) for tensor in tensors_among([result]))
        if is_module:
            with our_code():
                module, tensors = id(frame.f_locals["self"]), tensors_among([result])
                returns.calls[module] += 1
                if sums := tensors and sums_of(tensors[0]):
                    returns.outputs[module, returns.calls[module]] = Checksum(sums, here(SAVE_DEPTH, frame))
