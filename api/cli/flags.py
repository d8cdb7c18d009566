"""The pass's options as flags, under the names that they have everywhere else."""

from __future__ import annotations

import argparse

from castwise.cli import CommandError
from castwise.graph_rewrite.options import checked

_HELP = {
    "precision_mode": ("MODE", f"one of {', '.join(checked.MODES)}"),
    "precision_mode_v2": ("MODE", f"one of {', '.join(checked.V2_MODES)}"),
    "policy": ("FILE", "your own rules by node name and op type"),
    "modify_mixlist": ("FILE", "changes to the op lists, in Ascend's format"),
    "customize_dtypes": ("FILE", "types by node name and op type, in Ascend's format"),
    "target": ("DEVICE", "plan for cpu, cpu-bf16, cpu-amx or a GPU such as gpu-8.0, not for this machine"),
    "input_shapes": ("NAME:N,N;...", "the sizes to plan for, where the inputs leave them open"),
}


def add_to(parser: argparse.ArgumentParser) -> None:
    for key in checked.KEYS:
        metavar, text = _HELP[key]
        parser.add_argument(
            *dict.fromkeys((f"--{key.replace('_', '-')}", f"--{key}")), metavar=metavar, help=text
        )


def given(arguments: argparse.Namespace) -> dict[str, str]:
    """The options that were set, checked, as keyword arguments for any entry point."""
    keywords = {key: getattr(arguments, key) for key in checked.KEYS if getattr(arguments, key) is not None}
    try:
        checked.from_keywords(**keywords)
    except (ValueError, TypeError, OSError) as error:
        raise CommandError(error) from None
    return keywords
