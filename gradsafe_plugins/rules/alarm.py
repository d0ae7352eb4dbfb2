"""A rule's verdict, before any site is formatted or any name looked up."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsafe_plugins.observe.events import Backward, OptimizerInfo, Read
from gradsafe_plugins.observe.sites import Place
from gradsafe_plugins.report.model import SEVERITIES


@dataclass
class Alarm:
    rule: str
    culprit: Place | None
    message: str  # message and advice may name an optimizer by its role: "{stepped}"
    advice: str
    optimizers: dict[str, OptimizerInfo] = field(default_factory=dict)
    operation: str | None = None
    victims: list[Read] = field(default_factory=list)
    backward: Backward | None = None
    since: int | None = None  # of an ordering fault: the serial of the first event involved
    stops: bool = False  # nothing can be repaired
    stock_raises: bool = False
    forward_traceback: str | None = None

    @property
    def is_error(self) -> bool:
        return SEVERITIES[self.rule] == "error"
