"""`castwise run`: becomes `python script.py`, with a `sitecustomize` that brings castwise in."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path

from castwise.base import notices
from castwise.base.tf import TF1
from castwise.cli import CommandError, flags
from castwise.graph_rewrite.options import checked
from castwise.launch import detection, startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.epilog = "Options come before the script. They override the script's own precision settings."
    flags.add_to(parser)
    parser.add_argument(
        "--tf-api",
        "--tf_api",
        type=int,
        choices=(1, 2),
        help="the TensorFlow that the script is written for; 1 makes its `tf` tf.compat.v1 (default: detect)",
    )
    parser.add_argument("--report", metavar="FILE", help="write the largest graph's plan, as .html or JSON")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    command, environment = python_command(arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    # This process has imported TensorFlow, so a script run in it could no longer configure that.
    os.execve(sys.executable, command, environment)


def python_command(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment of the script's process."""
    target = _target(arguments)
    settings = {
        "options": _options(arguments),
        "report": _report(arguments.report),
        "tf_api": _tf_api(arguments.tf_api, target),
        "has_tf_keras": importlib.util.find_spec("tf_keras") is not None,
        "prefix": sys.prefix,
    }
    path = filter(None, (os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "CASTWISE_RUN": json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    return [sys.executable, *target], environment


def _target(arguments: argparse.Namespace) -> list[str]:
    if arguments.module is not None:
        if not arguments.module:
            raise CommandError("-m needs the name of a module")
        return ["-m", *arguments.module, *arguments.script]
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise CommandError("name a script to run, or a module with -m")
    if not os.path.exists(words[0]):
        hint = "; leave out the interpreter" if Path(words[0]).name.startswith("python") else ""
        raise CommandError(f"there is no script {words[0]!r}{hint}")
    return ["--", *words]


def _options(arguments: argparse.Namespace) -> dict[str, str]:
    """The flags, with absolute paths since the script may change directory."""
    given = flags.given(arguments)
    if not given:
        return {}
    chosen = checked.from_keywords(**given)
    names_mode = "precision_mode" in given or "precision_mode_v2" in given
    keywords = {
        "precision_mode": chosen.precision_mode if names_mode else None,
        "target": chosen.target,
        "input_shapes": given.get("input_shapes"),
        **{key: os.path.abspath(given[key]) for key in checked.FILE_KEYS if given.get(key)},
    }
    if given.get("policy", "").lstrip().startswith("{"):
        keywords["policy"] = given["policy"]
    return {key: value for key, value in keywords.items() if value}


def _report(path: str | None) -> str | None:
    if path is None:
        return None
    report = Path(path).absolute()
    # Better now than after hours of training.
    if report.is_dir() or not (report.parent.is_dir() and os.access(report.parent, os.W_OK)):
        raise CommandError(f"cannot write the report {path!r}: it must be a file in a writable folder")
    return str(report)


def _tf_api(given: int | None, target: list[str]) -> int | None:
    if TF1 and given == 2:
        raise CommandError("--tf-api 2 needs TensorFlow 2, but this Python has TensorFlow 1")
    if TF1 or given:
        return given
    evidence = detection.of_module(target[1]) if target[0] == "-m" else detection.of_script(target[1])
    if evidence and evidence.api == 1:
        notices.info(f"{evidence.what}, so the script's `tf` is tf.compat.v1; --tf-api 2 turns that off")
    return evidence.api if evidence else None
