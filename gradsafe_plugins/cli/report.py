"""Show saved reports, as text, as Markdown, as an HTML page or as SARIF.

Several files are merged: a fault that they share is shown once. The name that was given to --report
stands for the files of all the job's processes.

  gradsafe report report.json
  gradsafe report report.json --markdown
  gradsafe report report.rank*.json --html report.html
  gradsafe report report.json --baseline baseline.json --fail-on error --sarif report.sarif
"""

from __future__ import annotations

import argparse
import os
import sys

from gradsafe_plugins import __version__
from gradsafe_plugins.cli.options import checking_input, chosen_values
from gradsafe_plugins.job.config import add_fail_on
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.gate import failure_of
from gradsafe_plugins.report.html import render_html
from gradsafe_plugins.report.job_files import read_job
from gradsafe_plugins.report.markdown import render_markdown
from gradsafe_plugins.report.merge import Merged, merge, missing_ranks, ranks_among
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.phrases import printable, sources
from gradsafe_plugins.report.redaction import redacted
from gradsafe_plugins.report.roots import project_root
from gradsafe_plugins.report.sarif import render_sarif
from gradsafe_plugins.report.storage import check_writable, write_atomically
from gradsafe_plugins.report.text import render_report, summary_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE.json", help="the files that `gradsafe run --report` or a checker has written"
    )
    parser.add_argument("--markdown", action="store_true", help="print a short report to paste into an issue")
    parser.add_argument("--html", metavar="FILE", help="write one self-contained HTML page instead of the text")
    parser.add_argument("--sarif", metavar="FILE", help="write SARIF 2.1.0 instead, for code scanning")
    add_fail_on(parser)


def main(options: argparse.Namespace) -> int:
    values = chosen_values(options)
    with checking_input():
        reports = _read(options.files)
        is_job = len(reports) > 1 or not all(map(os.path.exists, options.files))
        if options.markdown or options.html is not None or options.sarif is not None:
            reports = {path: redacted(report) for path, report in reports.items()}  # old reports have full paths
        merged = merge(reports)
        ranks, size = ranks_among(reports.values())
        if is_job and len(ranks) < size:
            merged.report.blind_spots.append(missing_ranks(size - len(ranks), size))
            merged.report.cut_short = merged.report.cut_short or merged.report.blind_spots[-1]
        baseline = values.get("baseline")
        if "baseline" in values:  # otherwise keep the findings that the run itself marked as known
            merged.report.root = merged.report.root or project_root()
            (Baseline("", []) if baseline is None else Baseline.read(baseline)).recount(merged.report)
        _present(merged, options, baseline)
    if failure := failure_of(merged.report, values["fail_on"]):
        show(failure, sys.stderr if options.markdown else sys.stdout)
    return int(bool(failure))


def _present(merged: Merged, options: argparse.Namespace, baseline: str | None) -> None:
    inputs = [*options.files, *filter(None, [baseline])]
    texts = {}
    if options.html is not None:
        _check_target("html", options.html, inputs)
        texts[options.html] = render_html(merged)
    if options.sarif is not None:
        _check_target("sarif", options.sarif, [*inputs, *texts])
        texts[options.sarif] = render_sarif(merged.report, __version__, baseline is not None, options.files[0])
    for path, text in texts.items():
        try:
            write_atomically(text, path)
        except OSError as error:
            raise ValueError(f"cannot write the report to {path!r}: {error.strerror}") from None
    written = [f"wrote {printable(path)}" for path in texts]
    if texts:
        show("\n".join([summary_line(merged.report), *written]), sys.stderr if options.markdown else sys.stdout)
    if options.markdown or not texts:
        show(render_markdown(merged) if options.markdown else _as_text(merged), sys.stdout)


def _read(names: list[str]) -> dict[str, Report]:
    files: dict[str, tuple[str, Report]] = {}
    for name in names:
        for path, report in read_job(name).items():
            files.setdefault(os.path.realpath(path), (path, report))
    # The output lists these files, so drop their common folder, which may be private.
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path, _ in files.values()])
    return {os.path.relpath(path, folder): report for path, report in files.values()}


def _as_text(merged: Merged) -> str:
    if len(merged.sources) == 1:
        return render_report(merged.report)
    return f"merged from {printable(sources(merged.sources))}\n\n{render_report(merged.report, merged.seen_in)}"


def _check_target(form: str, path: str, inputs: list[str]) -> None:
    # `--html report.rank*.json` is an easy slip, and it would destroy the first rank's report.
    is_named_like_input = path.lower().endswith((".json", ".py")) and not path.lower().endswith(f".{form}.json")
    if is_named_like_input or os.path.realpath(path) in map(os.path.realpath, inputs):
        raise ValueError(f"--{form} {path} would overwrite a report or a program; end its name in .{form}")
    check_writable(path)
