"""`castwise build`."""

from __future__ import annotations

import argparse

from castwise.ops import loader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "CXX names the compiler, and CASTWISE_CACHE_DIR the folder for the libraries."


def run(arguments: argparse.Namespace) -> int:
    for path in loader.build_all():
        print(path)
    return 0
