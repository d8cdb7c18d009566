"""The command line. Each command has its arguments in `flags`, and a module with `run(arguments) -> int`."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from typing import TYPE_CHECKING, Sequence

from castwise.cli import flags

if TYPE_CHECKING:
    from castwise.graph_rewrite.options.checked import Options


class CommandError(Exception):
    """A mistake of the user's, which ends the command with one line and no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = flags.parser().parse_args(argv)
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        print("castwise: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(arguments: argparse.Namespace) -> int:
    from castwise.ops.loader import BuildError

    try:
        return int(importlib.import_module(f"{__name__}.{arguments.command}").run(arguments))
    except (CommandError, BuildError) as error:
        print(f"castwise: error: {error}", file=sys.stderr)
        return 1


def options_in(arguments: argparse.Namespace) -> Options:
    from castwise.graph_rewrite.options.checked import from_keywords

    try:
        return from_keywords(vars(arguments))
    except (ValueError, TypeError, OSError) as error:
        raise CommandError(error) from None
