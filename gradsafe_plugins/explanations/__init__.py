"""The catalogue of rules, which loads no torch.

Each .md file here declares one: a header with its position in lists, its severity and the labels of its lines; then
the text that is the one source of `gradsafe explain` and of docs/rules.md.
"""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

_CODE_BLOCK = re.compile(r"^```python\n(.*?)^```\n", re.MULTILINE | re.DOTALL)

_INTRODUCTION = """\
<!-- Edit gradsafe_plugins/explanations/*.md, then run: gradsafe explain --markdown > docs/rules.md -->
# Rules

`gradsafe explain RULE` prints a section of this page. Every example is a whole program, and the tests run it.

An **error** is repaired where that can be done exactly, and otherwise stops the run; only `non-finite-gradient` lets it
go on. A **warning** changes no number, and stops the run only under `strict`. A **note** is usually a mistake, but not
always, and never stops or fails a run. Under `on_violation="warn"`, nothing is repaired or stopped.
To silence a finding, pass `--ignore RULE[:PATH[:LINE]]` or `ignore=[...]`.
"""


@dataclass(frozen=True)
class Explanation:
    """All that is said about one rule."""

    summary: str  # one line
    body: str  # Markdown: the meaning, then the sections Wrong, Right and When to ignore it
    wrong: str  # a program that gets this rule and no other
    right: str  # the same program, corrected
    position: int = 0
    severity: str = "error"
    culprit_label: str = "at"
    victim_label: str = "saved"


def _read(path: Path) -> Explanation:
    header, summary, body = path.read_text(encoding="utf-8").split("\n\n", 2)
    fields = dict(line.split(": ") for line in header.splitlines())
    wrong, right = _CODE_BLOCK.findall(body)
    labels = fields["culprit"], fields.get("victim", Explanation.victim_label)
    return Explanation(summary, body, wrong, right, int(fields["position"]), fields["severity"], *labels)


_found = {path.stem: _read(path) for path in Path(__file__).parent.glob("*.md")}
CATALOGUE = dict(sorted(_found.items(), key=lambda item: item[1].position))
SEVERITIES = {rule: explanation.severity for rule, explanation in CATALOGUE.items()}


def explanation_of(rule: str) -> Explanation:
    return CATALOGUE[rule]


def as_text(rule: str) -> str:
    explanation = explanation_of(rule)
    body = _CODE_BLOCK.sub(lambda block: textwrap.indent(block[1], "    "), explanation.body)
    body = re.sub(r"^### (.*)", r"\1:", body, flags=re.MULTILINE)
    return f"{SEVERITIES[rule]}[{rule}]: {explanation.summary}\n\n{body.rstrip()}"


def as_markdown(rule: str | None = None) -> str:
    """One rule's section, or the whole page."""
    if rule is not None:
        explanation = explanation_of(rule)
        return f"## {rule}\n\n**{SEVERITIES[rule].capitalize()}.** {explanation.summary}\n\n{explanation.body}"
    table = "| Rule | Severity | Meaning |\n| --- | --- | --- |\n" + "".join(
        f"| [`{name}`](#{name}) | {severity} | {explanation_of(name).summary} |\n"
        for name, severity in SEVERITIES.items()
    )
    return "\n".join([_INTRODUCTION, table, *map(as_markdown, SEVERITIES)])
