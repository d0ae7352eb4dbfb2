"""Show saved reports, as text or as a page.

Several files are merged: a fault that they share is shown once. The name that was given to --report
stands for the files of all the job's processes.

  gradsafe report report.json
  gradsafe report report.rank*.json --html report.html
"""

from __future__ import annotations

import argparse
import os
import sys

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.html import render_html
from gradsafe_plugins.report.job_files import read_job
from gradsafe_plugins.report.merge import Merged, merge, note_missing_ranks
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.phrases import printable
from gradsafe_plugins.report.storage import check_writable, write_atomically
from gradsafe_plugins.report.text import render_report, summary_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE.json", help="written by --report or report_path")
    parser.add_argument("--html", metavar="FILE", help="write one self-contained page instead of the text")


def main(options: argparse.Namespace) -> int:
    try:
        reports = _read(options.files)
        merged = merge(reports)
        if len(reports) > 1 or not all(map(os.path.exists, options.files)):
            note_missing_ranks(merged, reports.values())
        if options.html is None:
            show(_as_text(merged), sys.stdout)
        else:
            _write_page(merged, options.html, options.files)
            show(f"{summary_line(merged.report)}\nwrote {printable(options.html)}", sys.stdout)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return 0


def _read(names: list[str]) -> dict[str, Report]:
    files: dict[str, tuple[str, Report]] = {}
    for name in names:
        for path, report in read_job(name).items():
            files.setdefault(os.path.realpath(path), (path, report))
    return dict(files.values())


def _as_text(merged: Merged) -> str:
    if len(merged.sources) == 1:
        return render_report(merged.report)
    return f"merged from {printable(', '.join(merged.sources))}\n\n{render_report(merged.report, merged.seen_in)}"


def _write_page(merged: Merged, path: str, inputs: list[str]) -> None:
    # `--html report.rank*.json` is an easy slip, and it would destroy the first rank's report.
    if path.lower().endswith((".json", ".py")) or os.path.realpath(path) in map(os.path.realpath, inputs):
        raise ValueError(f"--html {path} would overwrite a report or a program; name an .html file")
    check_writable(path)
    try:
        write_atomically(render_html(merged), path)
    except OSError as error:
        raise ValueError(f"cannot write the report to {path!r}: {error.strerror}") from None
