"""This module takes private paths and lines out of a report before it is stored, since people commit and share those.

A file in the project is named `models/head.py`, and one in an installed package `.../site-packages/timm/vit.py`.
Any other is named `.../launch.py`, and its source lines are left out.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import posixpath
import re
from dataclasses import is_dataclass, replace
from importlib import metadata
from typing import Any, Iterator, cast
from urllib.parse import unquote, urlsplit

from gradsafe_plugins.report import roots
from gradsafe_plugins.report.model import Frame, Report, Site
from gradsafe_plugins.report.roots import ELSEWHERE, in_package, is_absolute, project_root, slashed, within

_PATH_IN_TEXT = re.compile(r"""(?<![\w.:/\\~)\]])(?:~[/\\]|[A-Za-z]:[/\\]|/(?=[^\s/]+/))[^\s"'`,;()\[\]]+""")
_TRACEBACK_ENTRY = re.compile(r'^( *File ")(.*)(", line .*\n?)((?: {4}.*\n?)*)', re.MULTILINE)


def redacted(report: Report) -> Report:
    """Return a copy with no absolute path, and no source line from outside the project and the installed packages."""
    return cast(Report, _Redactor(report).clean(replace(report, root=None)))


class _Redactor:
    """This class rewrites the paths of one report, and knows where its project lies."""

    def __init__(self, report: Report) -> None:
        files = {frame.file for frame in _frames_in(report) if is_absolute(frame.file)}
        self._home = os.path.expanduser("~")
        self._root = _root_of(report, files, self._home)
        self._names = {file: self._name(file) for file in sorted(files, key=len, reverse=True)}

    def clean(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return list(map(self.clean, value))
        if isinstance(value, dict):
            return {key: self.clean(item) for key, item in value.items()}
        if not is_dataclass(value):
            return value
        fields = dict(vars(value))
        if fields.get("forward_traceback"):
            fields["forward_traceback"] = _TRACEBACK_ENTRY.sub(self._traceback_entry, fields["forward_traceback"])
        fields = self.clean(fields)
        if isinstance(value, Frame):
            fields["source"] = value.source if self._may_quote(fields["file"]) else ""
        if isinstance(value, Site) and not fields["source"]:
            fields.update(column=None, end_column=None)
        return type(value)(**fields)

    def _traceback_entry(self, entry: re.Match[str]) -> str:
        name = self._name(entry[2])
        return entry[1] + name + entry[3] + (entry[4] if self._may_quote(name) else "")

    def _may_quote(self, name: str) -> bool:
        return not name.startswith(ELSEWHERE) or in_package(name) is not None

    def _name(self, file: str) -> str:
        if ".." in slashed(file).split("/"):  # as in a traceback of `python ../launch.py`
            file = posixpath.normpath(slashed(file))
        if not is_absolute(file) and not file.startswith("../"):
            return file
        if installed := in_package(file):
            return f"{ELSEWHERE}site-packages/{installed}"
        # A project that starts at `/` or `/home` would spell the home folder out.
        is_private = within(file, self._home) and within(self._home, self._root)
        inside = None if is_private else within(file, self._root) or within(os.path.realpath(file), self._root)
        if inside:
            return inside
        editable = _in_editable_package(file)
        return f"{ELSEWHERE}site-packages/{editable}" if editable else ELSEWHERE + slashed(file).rpartition("/")[2]

    def _text(self, text: str) -> str:
        if text in self._names or not ("/" in text or "\\" in text):
            return self._names.get(text, text)
        for file, name in self._names.items():  # these may hold spaces, so they come first
            text = text.replace(file, name)
        for folder, start in ((self._root, ""), (self._home, "~/")):
            if folder and within(self._home, folder) is None and len(folder) > 1:
                text = re.sub(rf"(?<![\w.~]){re.escape(folder)}[/\\]", start, text)
        return _PATH_IN_TEXT.sub(lambda path: self._name(os.path.expanduser(path[0])), text)


def _frames_in(report: Report) -> Iterator[Frame]:
    for finding in report.findings:
        for site in filter(None, (finding.culprit, finding.backward, finding.origin, *finding.victims)):
            yield from (site, *site.stack)
        yield from (entry.site for entry in (*finding.timeline, *finding.corrected) if entry.site)


def _root_of(report: Report, files: set[str], home: str) -> str | None:
    """Return the project's folder. Infer it from the findings' files if `report.root` is missing or does not fit."""
    root = report.root
    own = {file for file in files if not in_package(file) and (within(file, root) or not _in_editable_package(file))}
    holds_code = not own or any(within(file, root) for file in own)
    if root and (roots.is_project(root) or holds_code) and within(f"{home}/", root) is None:
        return root
    sites = (site for it in report.findings for site in (it.backward, it.culprit, *it.victims) if site)
    places = [slashed(site.file) for site in sites if site.file in own]
    for file in places:
        if root is None and (end := roots.longest_end_in(project_root() or "", file)):  # run in another checkout
            return file[: -len(end) - 1]
        around = project_root(os.path.dirname(file))
        if around and roots.is_project(around) and within(f"{home}/", around) is None:
            return around
    folders = zip(*(file.split("/")[:-1] for file in places))
    common = "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, folders))
    is_too_wide = not common or within(f"{home}/", common) is not None
    return posixpath.dirname(places[0]) if places and is_too_wide else common or root


def _in_editable_package(file: str) -> str | None:
    return next(filter(None, (within(file, folder) for folder in _editable_packages())), None)


@functools.lru_cache(maxsize=None)
def _editable_packages() -> list[str]:
    """Return the folders of what `pip install -e` has installed."""
    folders = []
    for package in metadata.distributions():
        try:
            origin = json.loads(package.read_text("direct_url.json") or "{}")
        except ValueError:
            continue
        if origin.get("dir_info", {}).get("editable"):
            folders.append(re.sub(r"^/(?=\w:)", "", unquote(urlsplit(origin["url"]).path)))
    return folders
