"""Explain a rule: what it means, a wrong and a right example, and when to ignore it.

Without a rule, list them all.

  gradsafe explain gradient-leak
"""

from __future__ import annotations

import argparse
import difflib
import sys

from gradsafe_plugins.cli.options import UsageError
from gradsafe_plugins.explanations import SEVERITIES, as_markdown, as_text, explanation_of
from gradsafe_plugins.report.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help=", ".join(SEVERITIES))
    parser.add_argument("--markdown", action="store_true", help="print Markdown; without a rule, the whole manual page")


def main(options: argparse.Namespace) -> int:
    rule = options.rule
    if rule is not None and rule not in SEVERITIES:
        guess = "".join(f" (did you mean {name}?)" for name in difflib.get_close_matches(rule, SEVERITIES, n=1))
        raise UsageError(f"unknown rule {rule!r}{guess}; the rules are {', '.join(SEVERITIES)}")
    if options.markdown:
        print(as_markdown(rule), end="")
    elif rule is not None:
        show(as_text(rule), sys.stdout)
    else:
        rows = [f"{name:<28}{severity:<9}{explanation_of(name).summary}" for name, severity in SEVERITIES.items()]
        show("\n".join(rows), sys.stdout)
    return 0
