"""The report as plain data. Field names are the keys of the JSON format."""

from __future__ import annotations

import importlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from gradsafe_plugins import explanations

SCHEMA = 1

SEVERITIES = explanations.SEVERITIES  # of each rule, by its name

MAX_FINDINGS = 200
MAX_VICTIMS = 16
MAX_STACK = 24
MAX_TIMELINE = 40
MAX_SOURCE = 400  # characters of a line


@dataclass
class Frame:
    """One line of a running function."""

    file: str
    line: int
    function: str = ""
    source: str = ""  # the text of the line; empty where there is no source


@dataclass
class Site(Frame):
    """The innermost frame outside torch, gradsafe and the training framework."""

    stack: list[Frame] = field(default_factory=list)  # the user's frames, outermost first, this one last
    module: str | None = None  # path of the innermost running nn.Module, such as "Detector.levels.0"
    module_class: str | None = None  # its class, such as "torch.nn.modules.activation.ReLU"
    operation: str | None = None  # of a culprit, the write ("__iadd__"); of a victim, the node ("ReluBackward0")
    tensor: str | None = None  # of a victim, such as "float32[2, 128]"
    # Of a culprit: `source[column:end_column]` is the guilty expression. They do not tell two sites apart.
    column: int | None = field(default=None, compare=False)  # None if only the line is known
    end_column: int | None = field(default=None, compare=False)  # None too if it goes on in the next line


@dataclass
class TimelineEntry:
    """One event of an iteration."""

    kind: str  # "forward", "backward", "unscale", "clip", "step" or "clear"
    site: Frame | None = None
    optimizers: list[str] = field(default_factory=list)  # stepped, cleared, clipped, or given gradient
    role: str | None = None  # "saved", "overwritten", "needed" or "culprit"
    note: str = ""  # in a corrected order, what changes here
    scaled: bool = False  # of a step: it went through a GradScaler


class _Shown:
    """Short as a `repr`, whole when printed, and HTML in a notebook. The renderers import this module."""

    def __repr__(self) -> str:
        return str(_renderer("text").short_form(self))

    def __str__(self) -> str:
        text = _renderer("text")
        return str(text.render_finding(self) if isinstance(self, Finding) else text.render_report(self))

    def _repr_html_(self) -> str:
        return str(_renderer("html").render_fragment(self))


def _renderer(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


@dataclass(repr=False)
class Finding(_Shown):
    """One rule, broken at one culprit line."""

    rule: str
    severity: str  # "error", "warning" or "note"
    outcome: str  # "repaired", "stopped" or "flagged"
    message: str
    advice: str
    iteration: int = 0  # first seen
    count: int = 1  # backwards or steps at which it was seen
    culprit: Site | None = None
    victims: list[Site] = field(default_factory=list)
    backward: Site | None = None
    stock_pytorch: str = "silent"  # or "raises"
    copied_bytes: int = 0  # the most that the repair copied for one backward
    optimizers: dict[str, str] = field(default_factory=dict)  # role -> name; "stepped", "leaked_into", "meant_for"
    timeline: list[TimelineEntry] = field(default_factory=list)
    corrected: list[TimelineEntry] = field(default_factory=list)
    forward_traceback: str | None = None  # from anomaly mode
    unchecked_ranks: int = 0  # of its process group; their gradients are averaged with the repaired ones
    origin: Site | None = None  # where the tensor or the parameter came from
    known: bool = False  # the run's baseline lists it, so it fails nothing

    @property
    def identity(self) -> tuple[object, ...]:
        """What is the same wherever this fault is found."""
        culprit = self.culprit
        return (self.rule, culprit.file, culprit.line) if culprit else (self.rule, self.message)


@dataclass
class Checked:
    """How much the checker saw while it was watching, and how long the whole run was."""

    iterations: int = 0
    backwards: int = 0
    steps: int = 0
    saved_tensors: int = 0
    total_iterations: int | None = None  # these four: None in a report that did not record them
    tripwire_iterations: int | None = None  # checked after the window; schema 1 fixes the name
    unchecked_iterations: int | None = None
    sampled_iterations: int | None = None  # of those checked after the window, the ones whose values were too

    @property
    def is_nothing(self) -> bool:
        return not self.backwards and not self.tripwire_iterations


@dataclass(repr=False)
class Report(_Shown):
    """All that one checked run found."""

    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    checked: Checked = field(default_factory=Checked)
    rank: int | None = None  # in a distributed run
    ended: bool | None = None  # False while the run goes on, or if it was killed; None if not recorded
    world_size: int | None = None  # the number of ranks
    job: str | None = None  # shared by the processes of one `gradsafe run` or `exec`
    root: str | None = None  # the project's top folder; None in a stored report, whose paths start there
    cut_short: str | None = None  # why the run or its checking did not get to its end; it then fails a gate
    # These three tell which files on a shared folder belong together. The times are in milliseconds since 1970.
    slurm_job: str | None = field(default=None, compare=False)
    began: int | None = field(default=None, compare=False)  # the job, or its first attempt
    written: int | None = field(default=None, compare=False)

    @property
    def has_trained(self) -> bool:
        return bool(self.checked.total_iterations or self.findings)

    def counts(self) -> Counter[object]:
        """How often each finding has occurred so far, by its identity."""
        return Counter({finding.identity: finding.count for finding in self.findings})

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}
