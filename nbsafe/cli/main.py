"""The command line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from nbsafe import __version__
from nbsafe.cli import output
from nbsafe.cli.checker import check_paths

CLEAN, FINDINGS, COULD_NOT_RUN = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(argv)
    except SystemExit as stop:
        return COULD_NOT_RUN if stop.code else CLEAN
    results = check_paths(options.paths)
    if options.format == "json":
        _write(output.as_json(results), sys.stdout)
    else:
        _write(output.remarks(results), sys.stderr)
        _write(output.as_text(results), sys.stdout)
    if any(result.error for result in results):
        return COULD_NOT_RUN
    return FINDINGS if any(result.findings for result in results) else CLEAN


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbsafe", description="PyTorch DataLoader workers that work in notebooks.")
    parser.add_argument("--version", action="version", version=f"nbsafe {__version__}")
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="find what would stop a notebook's workers under spawn",
        description="Report the definitions, lambdas and handles that spawned workers cannot be given. Runs nothing.",
        epilog="Exit status: 0 clean, 1 findings, 2 a file could not be checked.",
    )
    check.add_argument("paths", nargs="+", metavar="NOTEBOOK", help="a notebook, or a folder to search for notebooks")
    check.add_argument("--format", choices=("text", "json"), default="text", help="how to print (default: text)")
    check.add_argument("--json", dest="format", action="store_const", const="json", help="short for --format json")
    return parser


def _write(text: str, stream: TextIO | None) -> None:
    if stream is None:
        return
    # Names and paths may hold characters that the terminal's encoding lacks.
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # As under `| head`. Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
