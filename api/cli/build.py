"""`castwise build`."""

from __future__ import annotations

import argparse

from castwise.ops import loader


def run(arguments: argparse.Namespace) -> int:
    for path in loader.build_all():
        print(path)
    return 0
