"""Every command's arguments. It imports no TensorFlow, so `--help` is quick and compiles nothing."""

from __future__ import annotations

import argparse
from pathlib import Path

import castwise
from castwise.graph_rewrite.options import table


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="castwise", description="Automatic mixed precision for TensorFlow.")
    top.add_argument("--version", action="version", version=f"castwise {castwise.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    command(
        "doctor",
        "show versions and devices, and prove that the rewrite runs",
        "The exit status is 1 if a check fails.",
    )
    command(
        "build",
        "compile the native libraries now, not on first need",
        "CXX names the compiler, and CASTWISE_CACHE_DIR the folder for the libraries.",
    )
    _explain(command("explain", "show what would be lowered in a saved model, and why"))
    _convert(command("convert", "write a mixed-precision copy of a saved model for inference"))
    _tune(command("tune", "find the fastest settings that keep a saved model's results on your data"))
    _run(command("run", "run a Python script in mixed precision, or one written for Ascend's adapter"))
    return top


def _explain(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    _weights(parser)
    parser.add_argument(
        "--batch-size",
        "--batch_size",
        metavar="N",
        type=int,
        default=32,
        help="for the memory estimate, where the model and --input-shapes leave it open (default: 32)",
    )


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The result runs in plain TensorFlow."
    _model(parser)
    parser.add_argument(
        "output", type=Path, help="a new folder; for a frozen graph a new file, text if it ends in .pbtxt"
    )
    _weights(parser)
    _data(parser, "real inputs to check the plan on: an array for each, by its name", is_required=False)


def _data(parser: argparse.ArgumentParser, text: str, is_required: bool) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE.npz", type=Path, required=is_required, help=text)
    add("--signature", metavar="NAME", help="the SavedModel's signature for it (default: serving_default)")
    add("--batch-size", "--batch_size", metavar="N", type=int, help="default: the model's own, or else 32")


def _weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        choices=("float16", "bfloat16"),
        help="store every weight that fits in this type, lowered or not",
    )


def _tune(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It keeps to the options that are given. Ctrl-C gives the best so far. The model with its weights "
        "must fit in protobuf's limit of 2 GB."
    )
    _model(parser)
    add = parser.add_argument
    _data(parser, "an array for each input, by its name", is_required=True)
    add("-o", "--output", metavar="FILE", type=Path, help="save the settings, for --policy")
    add(
        "--judge",
        choices=("error", "top1", "kl"),
        help="what --tolerance limits (default: error, and top1 loosely)",
    )
    add("--tolerance", metavar="X", type=float, default=0.03, help="default: %(default)s")
    add("--budget", metavar="SECONDS", type=float, default=table.TUNING_SECONDS, help="default: %(default)s")


def _run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.epilog = "Options come before the script. They override the script's own precision settings."
    _options(parser)
    parser.add_argument(
        "--tf-api",
        "--tf_api",
        type=int,
        choices=(1, 2),
        help="the TensorFlow that the script is written for; 1 makes its `tf` tf.compat.v1 (default: detect)",
    )
    parser.add_argument("--report", metavar="FILE", help="write the largest graph's plan, as .html or JSON")
    parser.add_argument(
        "--ranks", metavar="N", type=int, help="start N processes that train together, one GPU each"
    )
    parser.add_argument(
        "--share-network",
        "--share_network",
        action="store_true",
        help="let the ranks use this machine's network, where anyone can run code through their ports",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help="a SavedModel, a frozen graph (binary or text) or a .keras file"
    )
    parser.add_argument(
        "--outputs",
        metavar="NAME,...",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="a frozen graph's outputs (default: the nodes that nothing reads)",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="save the plan: as a page if FILE ends in .html, else as JSON",
    )
    _options(parser)


def _options(parser: argparse.ArgumentParser) -> None:
    for key, (takes, text) in table.OPTIONS.items():
        parser.add_argument(
            *dict.fromkeys((f"--{key.replace('_', '-')}", f"--{key}")), metavar=takes, help=text
        )
