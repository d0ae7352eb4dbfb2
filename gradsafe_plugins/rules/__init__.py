"""One module a rule, named after its explanation. Each has a subclass of `Rule` and calls it `RULE`."""

from __future__ import annotations

import importlib

from gradsafe_plugins.explanations import CATALOGUE
from gradsafe_plugins.rules.rule import Rule

RULES: list[type[Rule]] = [importlib.import_module(f"{__name__}.{name.replace('-', '_')}").RULE for name in CATALOGUE]
