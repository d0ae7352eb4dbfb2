"""This package is the catalogue of rules. It imports no torch, so `gradsafe explain` and the reports can use it.

Each Markdown file here declares the rule of its name, and is the source of `gradsafe explain` and of docs/rules.md.
A page has three parts, with a blank line between them: a header of `key: value` lines, a summary of one line, and the
body. `Explanation` describes each, and rules/rule.py shows how to write the code of a rule.
"""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

_CODE_BLOCK = re.compile(r"^```python\n(.*?)^```\n", re.MULTILINE | re.DOTALL)

_INTRODUCTION = """\
<!-- Edit gradsafe_plugins/explanations/*.md, then run: gradsafe explain --markdown > docs/rules.md -->
# Rules

Each finding names a rule, and `gradsafe explain RULE` prints that rule's section of this page. Every example is a whole
program, and the tests run it.

gradsafe repairs an **error** if it can give backward exactly the right values, and otherwise stops the run; only
`non-finite-gradient` lets it go on unrepaired. A **warning** leaves the training as it is, and stops the run only with
`--strict`. A **note** is usually a mistake, but not always, and never stops or fails a run. With `on_violation="warn"`,
nothing is repaired or stopped. To silence a finding, pass `--ignore RULE[:PATH[:LINE]]` or `ignore=[...]`.
"""


class Explanation:
    """An explanation holds the parts of one page."""

    def __init__(self, path: Path) -> None:
        # The body says what the fault is, and then has the sections "Wrong", "Right" and "When to ignore it".
        header, self.summary, self.body = path.read_text(encoding="utf-8").split("\n\n", 2)
        programs = _CODE_BLOCK.findall(self.body)
        if len(programs) != 2:
            raise ValueError(f"{path} must hold two Python blocks: a program that breaks only this rule, and its fix")
        self.wrong, self.right = programs
        fields = dict(line.split(": ") for line in header.splitlines())
        self.position = int(fields["position"])  # rules are listed and run in this order; give a new one the last
        self.severity = fields["severity"]  # "error", "warning" or "note"
        self.culprit_label = fields["culprit"]  # a finding prints this before the line of `Fault.culprit`
        self.victim_label = fields.get("victim", "saved")  # and this before each line of `Fault.victims`


_found = {path.stem: Explanation(path) for path in Path(__file__).parent.glob("*.md")}
CATALOGUE = dict(sorted(_found.items(), key=lambda item: item[1].position))
SEVERITIES = {rule: explanation.severity for rule, explanation in CATALOGUE.items()}


def explanation_of(rule: str) -> Explanation:
    return CATALOGUE[rule]


def as_text(rule: str) -> str:
    """Return a rule's page for a terminal."""
    body = _CODE_BLOCK.sub(lambda block: textwrap.indent(block[1], "    "), CATALOGUE[rule].body)
    body = re.sub(r"^### (.*)", r"\1:", body, flags=re.MULTILINE)
    return f"{SEVERITIES[rule]}[{rule}]: {CATALOGUE[rule].summary}\n\n{body.rstrip()}"


def as_markdown(rule: str | None = None) -> str:
    """Return a rule's section of docs/rules.md, or the whole page."""
    if rule is not None:
        return f"## {rule}\n\n**{SEVERITIES[rule].capitalize()}.** {CATALOGUE[rule].summary}\n\n{CATALOGUE[rule].body}"
    rows = (f"| [`{name}`](#{name}) | {page.severity} | {page.summary} |\n" for name, page in CATALOGUE.items())
    table = "| Rule | Severity | Meaning |\n| --- | --- | --- |\n" + "".join(rows)
    return "\n".join([_INTRODUCTION, table, *map(as_markdown, CATALOGUE)])
