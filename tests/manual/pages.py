"""Reads the fenced blocks of the manual, and compares the output that they show with the real one.

A block is one of these, and any other is an error:

- A `console` block holds commands after `$ `, each followed by its output. `...` stands for any text within a line,
  and on a line of its own for any lines. A command that fails must be followed by `$ echo $?`.
- A block whose first line is a comment with a file's name, or that follows `<!-- file: NAME -->`, is written to that
  file for the commands below it. If the repository has that file, the block must be an excerpt of it.
- A block that follows `<!-- not run: REASON -->` is left out.
"""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
KITS = ["lightning/README.md", "accelerate/README.md", "mmcv_hooks/README.md"]
# tests/cli/test_explain.py runs the programs of rules.md, and architecture.md is no manual for users.
DOCS = [f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")) if path.stem not in ("rules", "architecture")]
PAGES = ["README.md", *DOCS, *KITS]

FENCE = re.compile(r"^(?:<!-- (?P<mark>.*) -->\n)? *```(?P<language>.*)\n(?P<body>(?:.*\n)*?) *```$", re.MULTILINE)
ANY = "..."


@dataclass
class Block:
    """One fenced block of a page."""

    line: int
    span: tuple  # where its body lies in the page's text
    language: str
    body: str
    mark: str  # the HTML comment above it

    @property
    def is_excused(self):
        return self.mark.startswith("not run: ")

    @property
    def file(self):
        named = re.fullmatch(r"file: (\S+)", self.mark) or re.match(r"# ([\w/]+\.\w+)\n", self.body)
        return named and named[1]

    @property
    def commands(self):
        """Return each command of a `console` block with the lines that are shown below it."""
        before, *parts = re.split(r"^\$ ", self.body, flags=re.MULTILINE)
        assert not before, f"line {self.line}: a console block must start with `$ `"
        return [(command, shown) for command, *shown in map(str.splitlines, parts)]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(text):
    return [
        Block(text.count("\n", 0, found.start("body")), found.span("body"), found[2], found[3], found[1] or "")
        for found in FENCE.finditer(text)
    ]


def matches(shown, real):
    """Return whether the real lines are the shown ones, apart from `...` and timings."""

    def pattern_of(line):
        return r"(?:.*\n)*?" if line == ANY else ".*".join(map(re.escape, _untimed(line).split(ANY))) + r"\n"

    return bool(re.fullmatch("".join(map(pattern_of, shown)), "".join(f"{_untimed(line)}\n" for line in real)))


def _untimed(line):
    return re.sub(r"\b\d+(\.\d+)? ?m?s\b", "0 s", line)


def rewritten(shown, real):
    """Return the real lines, with `...` in the places where the shown ones have it."""
    if matches(shown, real):
        return shown
    written = [at for at, line in enumerate(shown) if line != ANY]
    places = dict(zip(written, _align([shown[at] for at in written], real)))
    lines, end = [], 0
    for at, place in places.items():
        is_cut = at > 0 and shown[at - 1] == ANY
        lines += [ANY] * (place > end) if is_cut else real[end:place]
        lines.append(_shortened_like(shown[at], real[place]))
        end = place + 1
    return lines + ([ANY] * (end < len(real)) if shown[-1:] == [ANY] else real[end:])


def _align(shown, real):
    """Return rising positions in `real` whose lines are, in sum, most like the shown ones."""
    best = [(0.0, [])] * (len(real) + 1)  # for each number of real lines, the score and positions so far
    for line in shown[: len(real)]:
        row = [(float("-inf"), [])]
        for at, other in enumerate(real):
            likeness = 1 if matches([line], [other]) else difflib.SequenceMatcher(None, line, other).ratio()
            row.append(max(row[-1], (best[at][0] + likeness, [*best[at][1], at]), key=lambda pair: pair[0]))
        best = row
    return best[-1][1]


def _shortened_like(shown, real):
    if matches([shown], [real]):
        return shown
    words, kept = real.split(" "), shown.count(" ")
    return " ".join([*words[:kept], ANY]) if shown.endswith(f" {ANY}") and kept < len(words) else real
