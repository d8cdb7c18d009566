"""The command line. Each command is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

import castwise
from castwise.ops.loader import BuildError

_COMMANDS = {
    "doctor": "show versions and devices, and prove that the rewrite runs",
    "build": "compile the native libraries now, not on first need",
    "explain": "show what would be lowered in a saved model, and why",
    "convert": "write a mixed-precision copy of a saved model for inference",
    "run": "run a Python script in mixed precision, or one written for Ascend's adapter",
}


class CommandError(Exception):
    """A mistake of the user's, which ends the command with one line and no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="castwise", description="Automatic mixed precision for TensorFlow.")
    parser.add_argument("--version", action="version", version=f"castwise {castwise.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        return int(command.run(arguments))
    except (CommandError, BuildError) as error:
        print(f"castwise: error: {error}", file=sys.stderr)
        return 1
