"""This package holds the rules, each of which finds one kind of fault. Read rule.py first: it shows how to add one.

Each page in explanations/ has a module here: the rule `stale-graph` is the class `StaleGraph` in stale_graph.py.
The other modules hold what several rules share. session/policy.py makes an instance of each class in `RULES`.
"""

from __future__ import annotations

import importlib

from gradsafe_plugins.explanations import CATALOGUE
from gradsafe_plugins.rules.rule import Rule

RULES: list[type[Rule]] = [
    getattr(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"), name.title().replace("-", ""))
    for name in CATALOGUE
]
