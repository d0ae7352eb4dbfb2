"""This module renders a report as one page with no script and nothing to fetch, or as a notebook cell's output."""

from __future__ import annotations

import functools
import html
import pkgutil
import re

from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.merge import Merged
from gradsafe_plugins.report.model import Finding, Frame, Report, TimelineEntry
from gradsafe_plugins.report.text import summary_line

# A report is read from a file, so only words that are known here become class names.
_CLASSES = frozenset(
    {"error", "warning", "repaired", "stopped", "flagged"}
    | {"forward", "backward", "unscale", "clip", "step", "clear"}
    | {"saved", "overwritten", "needed", "culprit"}
)

_MAX_LANES = 4  # a lane is one optimizer's column in a timeline; more would not fit the page
_LONGEST_UNBROKEN = 16  # characters of a lane's name
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>gradsafe report</title>
<style>
{style}</style>
</head>
<body>
{body}
</body>
</html>
"""
# `:not(#_)` gives each rule an id's specificity, to win over a notebook's own styles for tables, code and headings.
_SCOPE = ".gradsafe:not(#_)"
# These match the dark themes of JupyterLab, VS Code, Colab and Sphinx, which need not follow the system's theme.
_DARK_NOTEBOOK = ':is([data-jp-theme-light="false"], .vscode-dark, [theme="dark"], [data-theme="dark"])'
_DARK_COLOURS = re.compile(r"@media \(prefers-color-scheme: dark\) \{\s*:root \{(.*?)\}\s*\}", re.DOTALL)
_SELECTORS = re.compile(r"^( *)([^@\s{}][^{}\n]*?) \{", re.MULTILINE)


def render_html(merged: Merged) -> str:
    report, is_merged = merged.report, len(merged.sources) > 1
    sources = f"<p>Merged from {_text(phrases.sources(merged.sources))}</p>" if is_merged else ""
    header = (
        f'<header><p class="brand">gradsafe report</p><h1>{_verdict(report)}</h1>'
        f'<p class="summary">{_text(summary_line(report))}</p>{sources}</header>'
    )
    links, cards = [], []
    for number, (finding, seen_in) in enumerate(zip(report.findings, merged.seen_in), 1):
        link = f'<a href="#finding-{number}">{_text(finding.rule)}</a>'
        place = _location(finding.culprit) if finding.culprit else ""
        links.append(f'<li class="{_class(finding.severity)}">{link} {place}</li>')
        cards.append(_finding(finding, seen_in if is_merged else [], f' id="finding-{number}"'))
    contents = f"<nav><ol>{''.join(links)}</ol></nav>" if len(links) >= 3 else ""
    body = "\n".join(filter(None, [header, contents, *cards, _blind_spots(report)]))
    return _PAGE.format(style=_page_style(), body=body)


def render_fragment(shown: Report | Finding) -> str:
    """Return the HTML for a cell's output. It has no ids, since a notebook may hold many."""
    if isinstance(shown, Finding):
        body = _finding(shown, [])
    else:
        # On a card, so that it is readable whatever the notebook's background.
        header = f'<header class="card"><h2>{_verdict(shown)}</h2><p>{_text(summary_line(shown))}</p></header>'
        body = "\n".join([header, *(_finding(finding, []) for finding in shown.findings), _blind_spots(shown)])
    # These classes keep our headings out of the table of contents, and MathJax off a `$` in the source.
    body = re.sub(r"<(h[23])>", r'<\1 class="jp-toc-ignore">', body)
    return f'<style>\n{notebook_style()}</style>\n<div class="gradsafe tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def _blind_spots(report: Report) -> str:
    if not report.blind_spots:
        return ""
    spots = "".join(f"<li>{_prose(spot)}</li>" for spot in report.blind_spots)
    return (
        '<section class="card warning blind-spots"><h2>Blind spots</h2>'
        "<p>gradsafe could not check these parts of the run. Only PyTorch's own checks applied there.</p>"
        f"<ul>{spots}</ul></section>"
    )


def _verdict(report: Report) -> str:
    if not report.findings:
        if report.checked.is_nothing:
            return "Nothing was checked"
        if report.ended is False:
            return "No findings so far"
        return "No findings in the part that was checked" if report.checked.unchecked_iterations else "No findings"
    outcomes = {finding.outcome for finding in report.findings}
    ending = ", training stopped" if "stopped" in outcomes else ", repaired" if outcomes == {"repaired"} else ""
    return phrases.counted(len(report.findings), "finding") + ending


def _finding(finding: Finding, seen_in: list[str], anchor: str = "") -> str:
    facts = phrases.facts(finding, seen_in)
    parts = [
        f'<p class="tags"><span class="rule">{_text(finding.severity)}[{_text(finding.rule)}]</span> '
        f'<span class="pill {_class(finding.outcome)}">{_text(finding.outcome)}</span></p>',
        f"<h2>{_prose(finding.message)}</h2>",
        f'<ol class="places">{"".join(map(_place, phrases.excerpts(finding)))}</ol>',
        _timelines(finding),
        "<dl>" + "".join(f"<div><dt>{_text(name)}</dt><dd>{_text(fact)}</dd></div>" for name, fact in facts) + "</dl>",
    ]
    if finding.forward_traceback:
        lines = "\n".join(map(html.escape, phrases.printable_lines(finding.forward_traceback)))
        parts.append(f"<h3>Forward traceback, from anomaly mode</h3><pre>{lines}</pre>")
    if finding.advice:
        parts.append(f'<p class="help"><b>help</b> {_prose(finding.advice)}</p>')
    body = "\n".join(parts)
    return f'<article class="card {_class(finding.severity)}"{anchor}>\n{body}\n</article>'


def _place(place: phrases.Excerpt) -> str:
    site = place.site
    stack = ""
    if callers := phrases.callers_of(site):
        frames = "".join(
            f"<li>{_location(frame)} in {_text(frame.function)} <code>{_text(frame.source.strip())}</code></li>"
            for frame in (*reversed(callers), site)
        )
        stack = f"<details><summary>call stack</summary><ol>{frames}</ol></details>"
    before, expression, after = map(_text, phrases.around_expression(site))
    is_marked = place.role == "culprit" and expression
    source = before + (f"<mark>{expression}</mark>" if is_marked else expression) + after
    excerpt = f'<pre><span class="line">{site.line}</span><code>{source}</code></pre>' if source else ""
    folded = "".join(map(_place, place.folded))
    folded = folded and f'<details><summary>{place.more}</summary><ol class="places">{folded}</ol></details>'
    return (
        f'<li class="{place.role}"><span class="label">{place.label}</span><div><p>{_location(site)} '
        f'<span class="details">{_text(place.details)}</span></p>{excerpt}{stack}{folded}</div></li>'
    )


def _timelines(finding: Finding) -> str:
    names = (name for entry in (*finding.timeline, *finding.corrected) for name in entry.optimizers)
    lanes = list(dict.fromkeys(names))
    if len(lanes) > _MAX_LANES:  # keep the optimizers that the finding is about
        lanes = sorted(lanes, key=lambda name: name not in finding.optimizers.values())[:_MAX_LANES]
    figures = [
        f"<figure><figcaption>{title}</figcaption>{_timeline(finding, entries, lanes)}</figure>"
        for title, entries in (("This iteration", finding.timeline), ("Corrected order", finding.corrected))
        if entries
    ]
    return f'<div class="timelines">{"".join(figures)}</div>' if figures else ""


def _timeline(finding: Finding, entries: list[TimelineEntry], lanes: list[str]) -> str:
    """Draw a table in which time runs down. The first lane is for events with no lane of their own."""
    marked = [index for index, entry in enumerate(entries) if entry.role]
    name_of, rows = phrases.event_places(finding), []
    for index, entry in enumerate(entries):
        chip = f'<span class="chip {_class(entry.kind)}">{_text(phrases.action(entry))}</span>'
        others = [name for name in entry.optimizers if name not in lanes]
        first = chip if others or not entry.optimizers else ""
        chips = [first, *(chip if name in entry.optimizers else "" for name in lanes)]
        cells = "".join(f'<td class="lane">{content}</td>' for content in chips)
        path = ["path"]  # the last column joins the events of the fault with a line
        if marked and marked[0] < index <= marked[-1]:
            path.append("from-above")
        if marked and marked[0] <= index < marked[-1]:
            path.append("to-below")
        role = f'<span class="role">{_text(phrases.role(entry))}</span>' if entry.role else ""
        note = f'<span class="note">{_prose(entry.note)}</span>' if entry.note else ""
        note += f'<span class="others">{_text(phrases.sources(others))}</span>' if others else ""
        heading = "<td></td>"
        if site := entry.site:
            whole = _text(f"{phrases.location(site)}  {site.source.strip()}")
            heading = f'<th scope="row" title="{whole}">{_text(name_of(site))}</th>'
        rows.append(
            f'<tr class="{_class(entry.role) or ("changed" if entry.note else "")}">{heading}{cells}'
            f'<td class="{" ".join(path)}">{role}{note}</td></tr>'
        )
    first_lane = "model" if all(name in lanes for entry in entries for name in entry.optimizers) else "others"
    headings = ""
    for name in (first_lane, *lanes):
        text = f'<div class="long">{_text(name)}</div>' if len(name) > _LONGEST_UNBROKEN else _text(name)
        headings += f'<th scope="col">{text}</th>'
    return f"<table><thead><tr><td></td>{headings}<td></td></tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _location(frame: Frame) -> str:
    return f'<span class="location">{_text(phrases.location(frame))}</span>'


def _class(word: str | None) -> str:
    return word if word and word in _CLASSES else ""


def _text(text: str) -> str:
    return html.escape(phrases.printable(text))


def _prose(text: str) -> str:
    lines = map(html.escape, phrases.printable_lines(text))
    return "<br>".join(re.sub(r"`([^`]+)`", r"<code>\1</code>", line) for line in lines)


def _page_style() -> str:
    return (pkgutil.get_data("gradsafe_plugins.report", "page.css") or b"").decode()


@functools.lru_cache(maxsize=None)
def notebook_style() -> str:
    """Return the page's style so that it applies only inside the class "gradsafe", and undoes the notebook's there."""
    style = re.sub(r"/\*.*?\*/", "", _page_style())
    dark = "".join(_DARK_COLOURS.findall(style))
    style = _SELECTORS.sub(_scoped, _DARK_COLOURS.sub("", style))
    style = re.sub(r"([\d.]+)rem\b", lambda size: f"{float(size[1]) * 16:.4g}px", style)  # classic Jupyter's is 10px
    return (
        f"{_SCOPE} * {{ all: revert; }}\n{style}"
        f"{_SCOPE} {{ margin: 4px 0; padding: 0; background: none; color-scheme: light; }}\n"
        f"{_SCOPE} .card {{ margin-top: 6px; }}\n"
        f"{_DARK_NOTEBOOK} {_SCOPE} {{ color-scheme: dark; {dark} }}\n"
    )


def _scoped(rule: re.Match[str]) -> str:
    selectors = (_SCOPE if part in (":root", "body") else f"{_SCOPE} {part}" for part in rule[2].split(", "))
    return f"{rule[1]}{', '.join(selectors)} {{"
