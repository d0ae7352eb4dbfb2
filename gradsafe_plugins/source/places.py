"""This module records where in the user's program something happened.

Every save, write, backward and step captures a `Place` with `here()`, so that has to be cheap. A place is turned into
file names and source text only for a finding.
"""

from __future__ import annotations

import functools
import linecache
import multiprocessing.process
import os
import sys
import sysconfig
import weakref
from types import CodeType, FrameType, TracebackType
from typing import Iterator, List, Optional, Tuple

import torch
from torch import nn

from gradsafe_plugins._torch.compilers import GENERATED_CODE
from gradsafe_plugins._torch.modules import MODULE_CALL
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.report.model import MAX_SOURCE, MAX_STACK, Frame
from gradsafe_plugins.report.phrases import cell_file
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.bytecode import code_of, line_at
from gradsafe_plugins.source.cells import cell_and_line

# A *place* holds the code and line of each of the user's frames, innermost first, and the innermost running module.
Place = Tuple[List[Tuple[CodeType, int]], Optional["weakref.ref[nn.Module]"]]
NOWHERE: Place = ([], None)
Line = Tuple[str, int]  # file and line number

SAVE_DEPTH = 4  # how many of the user's frames are kept for each saved tensor
_IDENTITY_DEPTH = 3  # how many of the user's frames tell one call site from another
# The user's stack ends at these functions, which launch a script or a child process.
_LAUNCH, _PROCESS = Program.run.__code__, multiprocessing.process.BaseProcess.run.__code__
_TORCH_FOLDER, _OUR_FOLDER = (os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_FRAMEWORKS = (
    "lightning.",
    "pytorch_lightning.",
    "lightning_fabric.",
    "lightning_utilities.",
    "accelerate.",
    "deepspeed.",
    "mmengine.runner.",
    "mmengine._strategy.",
    "mmengine.optim.",
    "mmengine.hooks.",
    "mmengine.model.wrappers.",
    "mmengine.model.base_model.",
    "mmcv.runner.",
    "mmcv.parallel.",
    "mmdet.core.utils.dist_utils.",
    "mmdet.core.fp16.",
    "transformers.trainer.",
    "numpy.",
    "triton.",
    "typing_extensions.",
    *("_pytest.", "pluggy.", "xdist.", "execnet."),  # their variables lead to every collected test
    GENERATED_CODE,
)

_EXECUTED = "<string>"  # all code from `exec` has this file name, the user's as well as a framework's dataclass
_MAX_LINES = 16384

_is_users: dict[str, bool] = {}  # whether each file is the user's
_passed_over: set[str] = set()  # files that are not the user's
# Lines are cached by instruction, since `f_lineno` reads the code from its start. Holding the code keeps its id unique.
_user_lines: dict[tuple[int, int], tuple[CodeType, int]] = {}


def is_user_file(file: str, module: object) -> bool:
    """Return whether a file is the user's, and not torch's, gradsafe's, a framework's or the standard library's."""
    if file not in _is_users or file == _EXECUTED:
        # A script beside a folder named like a framework is still the user's, so frameworks go by module name.
        _is_users[file] = not (
            file.startswith((_TORCH_FOLDER, _OUR_FOLDER, "<frozen ", "<eval_with_key>"))
            or (file.startswith(_STANDARD_LIBRARY) and not is_installed(file))
            or f"{module}.".startswith(_FRAMEWORKS)
        )
    return _is_users[file]


@functools.lru_cache(maxsize=1024)
def is_user_path(file: str) -> bool:
    """Return whether a file is the user's, where the name of its module is not at hand."""
    names = (name for name, module in list(sys.modules.items()) if _file_of(module) == file)
    return is_user_file(file, "" if file in _is_users else next(names, ""))


def _file_of(module: object) -> object:
    """Return `__file__` without `getattr`, since a lazy module imports things when an attribute is read."""
    try:
        return object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None


def place_at(code: CodeType, instruction: int) -> Place:
    """Return the place of one instruction, which is nowhere if the code is not the user's."""
    if not is_user_path(code.co_filename):
        return NOWHERE
    known = _user_lines.get((id(code), instruction))
    if known is None:
        known = _user_lines.setdefault((id(code), instruction), (code, line_at(code, instruction)))
    return [known], None


def first_line_of(function: object) -> Place:
    code = code_of(function)
    return NOWHERE if code is None else ([(code, code.co_firstlineno)], None)


def is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename, frame.f_globals.get("__name__"))


def is_own_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


def is_called_by_user() -> bool:
    """Return whether the innermost frame that is not gradsafe's is the user's, and not torch's or a framework's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_own_frame(frame):
        frame = frame.f_back
    return is_user_frame(frame)


def user_frames() -> Iterator[FrameType]:
    """Yield the user's running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_frame(frame):
            yield frame
        frame = frame.f_back


def here(depth: int = MAX_STACK, frame: FrameType | None = None, until: FrameType | None = None) -> Place:
    """Capture up to `depth` of the user's frames, going outwards from `frame` and stopping at `until`."""
    frames = []
    module = None
    frame = frame or sys._getframe(1)
    while frame is not None and frame is not until:
        code = frame.f_code
        if module is None and code is MODULE_CALL:
            module = weakref.ref(frame.f_locals["self"])
        elif code.co_filename not in _passed_over:
            known = _user_lines.get((id(code), frame.f_lasti)) or _learn(frame)
            if known is not None:
                frames.append(known)
                depth -= 1
                if not depth:
                    break
            elif code is _LAUNCH or code is _PROCESS:
                break
        frame = frame.f_back
    return frames, module


def _learn(frame: FrameType) -> tuple[CodeType, int] | None:
    """Cache and return a frame's code and line, or return None if the frame is not the user's."""
    code = frame.f_code
    if not is_user_frame(frame):
        if code.co_filename not in (_LAUNCH.co_filename, _PROCESS.co_filename, _EXECUTED):
            _passed_over.add(code.co_filename)
        return None
    if len(_user_lines) > _MAX_LINES:
        _user_lines.clear()
    return _user_lines.setdefault((id(code), frame.f_lasti), (code, frame.f_lineno))


def passed_by(entry: TracebackType) -> tuple[CodeType, int]:
    """Return the code and line at which an exception passed a frame, as a place holds them."""
    code = entry.tb_frame.f_code
    return _user_lines.setdefault((id(code), entry.tb_lasti), (code, entry.tb_lineno))


def instruction_of(place: Place) -> int | None:
    """Return the bytecode offset of a place's innermost frame, by finding that very pair in `_user_lines`."""
    return next((offset for (_, offset), known in _user_lines.copy().items() if known is place[0][0]), None)


def call_site(whole_stack: bool, own_frames: int) -> tuple[Place, tuple[object, ...]]:
    """Return the current place, and a key that tells call sites apart even if they share a helper function.

    The innermost `own_frames` are skipped, since Python has to create an object for each frame that is looked at.
    """
    place = here(MAX_STACK if whole_stack else _IDENTITY_DEPTH, sys._getframe(own_frames))
    identity: tuple[object, ...] = ()
    for code, line in place[0][:_IDENTITY_DEPTH]:
        identity += code.co_filename, line
    return place, identity


def outside_modules() -> Place:
    """Return the place from which the outermost running module was called."""
    start = frame = sys._getframe(1)
    while frame.f_back is not None:
        if frame.f_code is MODULE_CALL:
            start = frame.f_back
        frame = frame.f_back
    return here(1, start)


def module_of(place: Place) -> nn.Module | None:
    return None if place[1] is None else place[1]()


def line_of(place: Place | None) -> Line | None:
    if not place or not place[0]:
        return None
    code, line = place[0][0]
    return code.co_filename, line


def where(place: Place | None) -> str:
    """Return the file and line, for a message."""
    line = line_of(place)
    return f"{line[0]}:{line[1]}" if line else "an unknown line"


def frames_of(place: Place) -> list[Frame]:
    """Return the frames of a place as a report holds them, outermost first."""
    return [_frame(code, line or 0) for code, line in reversed(place[0])]


def source_of(file: str, line: int) -> str:
    return linecache.getline(file, line).rstrip()[:MAX_SOURCE]


def _frame(code: CodeType, line: int) -> Frame:
    file, source = code.co_filename, source_of(code.co_filename, line)
    if in_cell := cell_and_line(file, line):
        file, line = cell_file(in_cell[0]), in_cell[1]
    return Frame(file if file.startswith("<") else os.path.abspath(file), line, code.co_name, source)
