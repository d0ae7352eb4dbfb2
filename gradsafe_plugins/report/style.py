"""The one style sheet, for a page of our own and for a part of a notebook's."""

from __future__ import annotations

import functools
import pkgutil
import re

# The id raises every rule above those that notebooks have for tables, code and headings in an output.
_SCOPE = ".gradsafe:not(#_)"
# JupyterLab, VS Code, Colab and Sphinx. A notebook's theme need not be the system's.
_DARK_NOTEBOOK = ':is([data-jp-theme-light="false"], .vscode-dark, [theme="dark"], [data-theme="dark"])'
_DARK_COLOURS = re.compile(r"@media \(prefers-color-scheme: dark\) \{\s*:root \{(.*?)\}\s*\}", re.DOTALL)
_SELECTORS = re.compile(r"^( *)([^@\s{}][^{}\n]*?) \{", re.MULTILINE)


def page_style() -> str:
    return (pkgutil.get_data("gradsafe_plugins.report", "page.css") or b"").decode()


@functools.lru_cache(maxsize=None)
def notebook_style() -> str:
    """It reaches only what is inside an element of the class "gradsafe", and undoes the notebook's own rules there."""
    style = re.sub(r"/\*.*?\*/", "", page_style())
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
