"""One module a rule, named after its explanation: `stale-graph` is the class `StaleGraph` in stale_graph.py."""

from __future__ import annotations

import importlib

from gradsafe_plugins.explanations import CATALOGUE
from gradsafe_plugins.rules.rule import Rule

RULES: list[type[Rule]] = [
    getattr(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"), name.title().replace("-", ""))
    for name in CATALOGUE
]
