"""Test what gradsafe relies on in this torch, and try it on a device.

The exit status is 1 if anything fails. What fails is switched off in a run, and its report says so.

  gradsafe doctor
  gradsafe doctor --device cuda
"""

from __future__ import annotations

import argparse
import platform

import gradsafe_plugins
from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.report.phrases import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", metavar="D", help="where to try a repair (default: %(default)s)")


def main(options: argparse.Namespace) -> int:
    from gradsafe_plugins.cli import doctor_checks as doctor  # loads torch

    try:
        device = doctor.usable_device(options.device)
    except ValueError as error:
        raise UsageError(str(error)) from None
    rows = [*doctor.seams(), *doctor.trials(device)]
    print(f"gradsafe {gradsafe_plugins.__version__}, {doctor.TORCH}, Python {platform.python_version()}, {device}\n")
    width = max(len(row.subject) for row in rows)
    for row in rows:
        print(printable(f"{row.subject:<{width}}  {'FAILED' if row.failure else 'ok':<6}  {row.failure}").rstrip())
    return int(any(row.failure for row in rows))
