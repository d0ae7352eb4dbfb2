"""This module defines the report as plain data. The names of the fields are the keys of the JSON format."""

from __future__ import annotations

import importlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA = 1
MAX_FINDINGS = 200
MAX_VICTIMS = 16
MAX_STACK = 24
MAX_TIMELINE = 40
MAX_SOURCE = 400  # characters of a line


@dataclass
class Frame:
    """A frame is one line of a running function. `Site` describes its fields."""

    file: str
    line: int
    function: str = ""
    source: str = ""


@dataclass
class Site(Frame):
    """A site is a line of your program: the innermost frame outside torch, gradsafe and the training framework.

    Attributes:
        file, line, function: The place. The file of a notebook's cell is like "<Cell In[3]>".
        source: The text of the line, or "" if there is no source.
        stack: The frames of your code, with the outermost first and this one last.
        module: The path of the innermost running `nn.Module`, such as "Detector.levels.0".
        module_class: The class of that module, such as "torch.nn.modules.activation.ReLU".
        operation: The write that the line made ("__iadd__"), or the node that saved a tensor ("ReluBackward0").
        tensor: The tensor that was saved, such as "float32[2, 128]".
        column, end_column: `source[column:end_column]` is the expression at fault. Both are None if only the line
            is known, and `end_column` is None if the expression goes on in the next line.

    Example:
        >>> site = checker.report.findings[0].culprit
        >>> site.line, site.operation, site.source[site.column : site.end_column]
        (7, 'add_', 'y.add_(1)')
    """

    stack: list[Frame] = field(default_factory=list)
    module: str | None = None
    module_class: str | None = None
    operation: str | None = None
    tensor: str | None = None
    column: int | None = field(default=None, compare=False)
    end_column: int | None = field(default=None, compare=False)


@dataclass
class TimelineEntry:
    """A timeline entry is one event of an iteration, such as a backward or a step."""

    kind: str  # "forward", "backward", "unscale", "clip", "step" or "clear"
    site: Frame | None = None
    optimizers: list[str] = field(default_factory=list)  # the optimizers whose parameters the event touched
    role: str | None = None  # "saved", "overwritten", "needed" or "culprit"
    note: str = ""  # says what changes here, in a corrected order
    scaled: bool = False  # the step went through a GradScaler


class _Shown:
    """This base gives a short `repr`, the whole text when printed, and HTML in a notebook."""

    def __repr__(self) -> str:
        return str(_renderer("text").short_form(self))

    def __str__(self) -> str:
        text = _renderer("text")
        return str(text.render_finding(self) if isinstance(self, Finding) else text.render_report(self))

    def _repr_html_(self) -> str:
        return str(_renderer("html").render_fragment(self))


def _renderer(name: str) -> Any:
    """Load text.py or html.py at its first use, since both are written in terms of the classes here."""
    return importlib.import_module(f"{__package__}.{name}")


@dataclass(repr=False)
class Finding(_Shown):
    """A finding is one rule that one line of your program has broken. Printing it shows the whole explanation.

    Attributes:
        rule: The name of the rule. `gradsafe explain RULE` describes it.
        severity: "error", "warning" or "note".
        outcome: "repaired", "stopped", or "flagged" if gradsafe only reported the fault.
        message, advice: What happened, and what to change. Their wording may differ between releases.
        iteration: The iteration in which the fault was first seen, counted from 0.
        count: The number of backwards or steps at which it was seen.
        culprit: The line that is at fault, if it is known.
        victims: The lines that saved the overwritten tensors, or that built the outdated graph.
        backward: The line of the backward that needed those tensors.
        stock_pytorch: "raises" or "silent", which is what PyTorch does about this fault without gradsafe.
        copied_bytes: The most that the repair copied for one backward.
        optimizers: The names of the optimizers involved, by their role: "stepped", "leaked_into" or "meant_for".
        timeline, corrected: For a fault of order, the iteration as it ran and as it should run.
        forward_traceback: The traceback of the forward operation, from PyTorch's anomaly mode.
        unchecked_ranks: The number of ranks without gradsafe, whose gradients are averaged with the repaired ones.
        origin: The line that the tensor or the parameter came from.
        known: True if the run's baseline lists the finding, so that it fails nothing.

    Example:
        >>> finding = checker.report.findings[0]
        >>> finding.rule, finding.outcome, finding.culprit.line
        ('saved-tensor-mutated', 'repaired', 7)
    """

    rule: str
    severity: str
    outcome: str
    message: str
    advice: str
    iteration: int = 0
    count: int = 1
    culprit: Site | None = None
    victims: list[Site] = field(default_factory=list)
    backward: Site | None = None
    stock_pytorch: str = "silent"
    copied_bytes: int = 0
    optimizers: dict[str, str] = field(default_factory=dict)
    timeline: list[TimelineEntry] = field(default_factory=list)
    corrected: list[TimelineEntry] = field(default_factory=list)
    forward_traceback: str | None = None
    unchecked_ranks: int = 0
    origin: Site | None = None
    known: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        """Return a key that is equal wherever the same fault is found."""
        culprit = self.culprit
        return (self.rule, culprit.file, culprit.line) if culprit else (self.rule, self.message)


@dataclass
class Checked:
    """This class counts what was checked. The first four counts cover only the fully checked iterations."""

    iterations: int = 0
    backwards: int = 0
    steps: int = 0
    saved_tensors: int = 0
    # The next four are None in a report from a release that did not count them.
    total_iterations: int | None = None
    tripwire_iterations: int | None = None  # iterations with only the lighter checks; schema 1 fixes the name
    unchecked_iterations: int | None = None
    sampled_iterations: int | None = None  # lighter-checked iterations whose saved values were compared too

    @property
    def is_nothing(self) -> bool:
        return not self.backwards and not self.tripwire_iterations


@dataclass(repr=False)
class Report(_Shown):
    """A report holds all that one checked run found. Printing it shows every finding and the summary.

    Attributes:
        findings: The findings, in the order in which they were made.
        blind_spots: A sentence for each part of the run that gradsafe could not check.
        checked: The numbers of iterations, backwards, steps and saved tensors that were checked.
        rank, world_size: The rank of the process and the number of ranks, in a distributed run.
        ended: False while the run goes on or if it was killed, and None in a report of an early release.
        job: A name that all processes of one `gradsafe run` or `gradsafe exec` share.
        root: The project's top folder. It is None in a stored report, whose paths start at that folder.
        cut_short: Why the run or its checking did not get to its end. Such a run fails `--fail-on`.
        slurm_job, began, written: Slurm's id of the job, when its first attempt began, and when the file was written,
            in milliseconds since 1970. They tell which files in a shared folder belong together.

    Example:
        >>> with Checker() as checker:
        ...     train()
        >>> checker.report
        <Report: 100 iterations; 1 error (1 repaired)>
    """

    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    checked: Checked = field(default_factory=Checked)
    rank: int | None = None
    ended: bool | None = None
    world_size: int | None = None
    job: str | None = None
    root: str | None = None
    cut_short: str | None = None
    slurm_job: str | None = field(default=None, compare=False)
    began: int | None = field(default=None, compare=False)
    written: int | None = field(default=None, compare=False)

    @property
    def has_trained(self) -> bool:
        return bool(self.checked.total_iterations or self.findings)

    def counts(self) -> Counter[object]:
        """Return how often each finding has occurred so far, by its identity."""
        return Counter({finding.identity: finding.count for finding in self.findings})

    def to_dict(self) -> dict[str, Any]:
        """Return the report as the dicts and lists of the JSON format."""
        return {"schema": SCHEMA, **asdict(self)}
