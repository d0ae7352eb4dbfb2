"""This module holds the wording and the choice of source lines that all forms of a report share."""

from __future__ import annotations

import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable, Iterable, Sequence

from gradsafe_plugins.explanations import CATALOGUE
from gradsafe_plugins.report.model import MAX_SOURCE, MAX_VICTIMS, Finding, Frame, Site, TimelineEntry

_CULPRIT_LABELS = {rule: explanation.culprit_label for rule, explanation in CATALOGUE.items()}
_VICTIM_LABELS = {rule: explanation.victim_label for rule, explanation in CATALOGUE.items()}
_OPTIMIZER_LABELS = {"stepped": "optimizer", "leaked_into": "leaked into", "meant_for": "meant for"}
_STOCK_PYTORCH = {"raises": "would have raised an error", "silent": "would have raised no error"}
_MAX_SOURCES = 16
_MAX_LISTED = 10
_MAX_SAVES = 3
_MAX_FILE_NAME = 28  # characters, in a timeline
_CELL = re.compile(r"<(Cell In\[\d+\])>")
# A comment at the end of a line. One that holds a quote may be the inside of a string, so it does not count.
_COMMENT = re.compile(r"\s+#[^'\"]*$")
_PACKAGES = (
    *("pytest", "_pytest", "pluggy", "xdist", "execnet", "pytest_asyncio", "anyio", "hypothesis", "nose2", "coverage"),
    *("hydra", "hydra_plugins", "submitit", "absl", "click", "typer", "fire"),
    *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "nest_asyncio", "decorator"),
    *("google/colab", "colab_kernel_launcher", "debugpy", "ipdb"),
)
_COMMANDS = ("pytest", "py.test", "ipython", "ipython3", "nose2", "coverage")
# Match these tools only where pip installs them, since a project may have a hydra.py or a folder fire/ of its own.
# The standard library, with unittest and asyncio, is never in a stack.
_LAUNCHERS = re.compile(
    rf"/(?:site|dist)-packages/(?:{'|'.join(_PACKAGES)})(?:/|\.py$)"
    rf"|/(?:bin|Scripts)/(?:{'|'.join(map(re.escape, _COMMANDS))})(?:$|\.exe/)"
)


@dataclass
class Excerpt:
    """An excerpt is one of the source lines that a finding shows."""

    role: str  # "saved", "culprit" or "needed"
    label: str
    site: Site
    details: str
    # Further lines that saved a tensor, shown as "and 2 more lines".
    folded: list[Excerpt] = field(default_factory=list)

    @property
    def more(self) -> str:
        return f"and {counted(len(self.folded), 'more line')}"


def excerpts(finding: Finding) -> list[Excerpt]:
    """Return the line at fault, and then the lines where the tensor was made, saved and needed."""
    label = _VICTIM_LABELS.get(finding.rule, "saved")
    culprit, backward = finding.culprit, finding.backward
    found = [Excerpt("culprit", _CULPRIT_LABELS.get(finding.rule, "at"), culprit, _details(culprit))] if culprit else []
    if finding.origin:
        found.append(Excerpt("saved", "comes from", finding.origin, _details(finding.origin)))
    by_line: dict[tuple[str, int], list[Site]] = {}
    for victim in finding.victims:
        if victim != culprit:
            by_line.setdefault((victim.file, victim.line), []).append(victim)
    at_least = "at least " if len(finding.victims) >= MAX_VICTIMS else ""  # a finding's list is capped
    for number, victims in enumerate(by_line.values()):
        times = f"({at_least}{len(victims)} times) " if len(victims) > 1 else ""
        saved = Excerpt("saved", label, victims[0], (times + _details(*victims)).rstrip())
        (found if number < _MAX_SAVES else found[-1].folded).append(saved)
    reads_saved = bool(finding.victims) or _CULPRIT_LABELS.get(finding.rule) == "overwritten"
    if backward and not (culprit and (culprit.file, culprit.line) == (backward.file, backward.line)):
        found.append(Excerpt("needed", "needed" if reads_saved else "backward", backward, ""))
    return found


def around_expression(site: Site) -> tuple[str, str, str]:
    """Split a line into the text before, of and after the expression at fault, which by default is all its code.

    The middle is empty if the expression lies past the part of a very long line that a report holds.
    """
    source, start, end = site.source.rstrip(), site.column, site.end_column
    if start is not None and start >= len(source) and start >= MAX_SOURCE:
        return source.lstrip(), "", ""
    indent, code_end = len(source) - len(source.lstrip()), len(_COMMENT.sub("", source[:MAX_SOURCE]))
    end = code_end if end is None else end
    if start is None or not indent <= start < min(end, len(source)):
        start, end = indent, code_end
    return source[indent:start], source[start:end], source[max(start, end) :]


def facts(finding: Finding, seen_in: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Return the labels and texts of the lines under the excerpts. `seen_in` names the ranks of a merged report."""
    found = [(_OPTIMIZER_LABELS.get(role, role), name) for role, name in finding.optimizers.items()]
    if finding.outcome == "repaired" and not finding.victims:
        found.append(("saved", "at a line that gradsafe could not identify"))
    # A finding is printed when it is new, and "1 time" would read as if it never came again.
    repeats = f" ({counted(finding.count, 'time')} in all)" if finding.count > 1 else ""
    found.append(("first seen", f"iteration {finding.iteration}{repeats}"))
    found.append(("PyTorch alone", _STOCK_PYTORCH.get(finding.stock_pytorch, finding.stock_pytorch)))
    if finding.outcome == "repaired":
        cost = f" ({size(finding.copied_bytes)} for each backward)" if finding.copied_bytes else ""
        ranks = counted(finding.unchecked_ranks, "rank")
        unchecked = f"{ranks} ran without gradsafe, so averaged gradients may be wrong"
        claim = unchecked if finding.unchecked_ranks else "gradients are exact"
        found.append(("repaired", f"backward now reads a copy of the saved values{cost}; {claim}"))
    elif finding.outcome == "stopped":
        found.append(("stopped", "training ended here"))
    elif finding.stock_pytorch == "raises":
        found.append((finding.outcome, "not repaired; PyTorch's error was left as it is"))
    else:
        found.append((finding.outcome, "not repaired; training went on"))
    if finding.known:
        found.append(("known", "the baseline report already lists this finding"))
    if seen_in:
        found.append(("reported by", sources(seen_in)))
    return found


def event_places(finding: Finding) -> Callable[[Frame], str]:
    """Return a function that names a timeline's lines briefly. Paths would push the corrected order off the screen."""
    sites = [finding.culprit, *(entry.site for entry in (*finding.timeline, *finding.corrected))]
    is_one_file = finding.culprit and len({site.file for site in sites if site}) == 1
    return (lambda site: f"line {site.line}") if is_one_file else _short_location


def _short_location(site: Frame) -> str:
    name = printable(os.path.basename(site.file))
    name = name if len(name) <= _MAX_FILE_NAME else "..." + name[3 - _MAX_FILE_NAME :]
    return location(site) if is_cell(site.file) else f"{name}:{site.line}"


def action(entry: TimelineEntry) -> str:
    kind = "zero_grad" if entry.kind == "clear" else entry.kind
    return f"scaler {kind}" if entry.scaled else kind


def role(entry: TimelineEntry) -> str:
    """Return the part that the event plays in the fault, or an empty string."""
    return "at fault" if entry.role == "culprit" else entry.role or ""


def title(finding: Finding, quote: Callable[[str], str] = str) -> str:
    """Return a finding's rule and place, such as "error[stale-graph] at train.py:40"."""
    place = f" at {quote(location(finding.culprit))}" if finding.culprit else ""
    return quote(f"{finding.severity}[{finding.rule}]") + place


def location(frame: Frame) -> str:
    """Name a line, by a relative path if its file is inside the current folder."""
    if cell := _CELL.fullmatch(frame.file):
        return f"{cell[1]}, line {frame.line}"
    with suppress(OSError):
        folder = os.path.join(os.getcwd(), "")
        if frame.file.startswith(folder) and folder != os.sep:
            return f"{frame.file[len(folder) :]}:{frame.line}"
    return f"{frame.file}:{frame.line}"


def locations(frames: Sequence[Frame]) -> str:
    joint = "; " if any(is_cell(frame.file) for frame in frames) else ", "  # a place in a cell has a comma of its own
    return joint.join(map(location, frames))


def cell_file(number: int) -> str:
    """Return the file name that a report holds for a notebook's cell."""
    return f"<Cell In[{number}]>"


def is_cell(file: str) -> bool:
    return bool(_CELL.fullmatch(file))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sources(names: Sequence[str]) -> str:
    """List the ranks or files that something came from, of which a job may have thousands."""
    more = len(names) - _MAX_SOURCES
    return ", ".join(names[:_MAX_SOURCES]) + (f" and {more:,} more" if more > 0 else "")


def size(byte_count: int) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("kB", 2**10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return counted(byte_count, "byte")


def first_few(items: Iterable[str]) -> list[str]:
    """Return the first ten items, and one that counts the rest."""
    lines = list(items)
    return lines if len(lines) <= _MAX_LISTED else [*lines[:_MAX_LISTED], f"and {len(lines) - _MAX_LISTED:,} more"]


def printable(text: str) -> str:
    """Return the text as one line, with escapes for whatever would drive a terminal or reorder the text."""
    return re.sub(r"[^ -~]", _escape_if_hidden, text.expandtabs(4))


def _escape_if_hidden(match: re.Match[str]) -> str:
    hidden = unicodedata.category(match[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return match[0].encode("unicode_escape").decode("ascii") if hidden else match[0]


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in re.split(r"\r?\n", text.rstrip("\r\n"))]


def _details(*sites: Site) -> str:
    """Describe the modules, operations and tensors of sites that share their line."""
    modules = _one_for_all((site.module for site in sites), "other module")
    operations = _one_for_all((site.operation for site in sites), "other operation")
    tensors = _one_for_all((site.tensor for site in sites), "other shape")
    what = ", ".join(part for part in (operations, tensors) if part)
    return " ".join(part for part in (modules and f"in {modules}", what and f"({what})") if part)


def _one_for_all(names: Iterable[str | None], other: str) -> str:
    """Sum up names as "a", "a and b" or "a and 2 other modules", where `other` is "other module"."""
    first, *rest = dict.fromkeys(name for name in names if name) or [""]
    return f"{first} and {rest[0] if len(rest) == 1 else counted(len(rest), other)}" if rest else first


def callers_of(site: Site) -> list[Frame]:
    """Return the frames worth showing, innermost first: not those of the tool that started the program."""
    callers = []
    is_launcher = False
    # Frames above a cell's top level belong to the notebook software, wherever that is installed.
    cells = (at for at, frame in enumerate(site.stack) if is_cell(frame.file) and frame.function == "<module>")
    for frame in reversed(site.stack[next(cells, 0) : -1]):
        # A tool also runs code that it generates, such as the `python -c` that starts a worker of xdist.
        is_generated = frame.file.startswith("<") and not frame.source
        is_launcher = bool(_LAUNCHERS.search(frame.file.replace("\\", "/"))) or (is_launcher and is_generated)
        if not is_launcher:
            callers.append(frame)
    return callers
