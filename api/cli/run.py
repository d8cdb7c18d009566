"""`castwise run`: becomes `python script.py`, with a `sitecustomize` that brings castwise in."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path

from castwise.base import files, notices
from castwise.base.tf import TF1, gpus
from castwise.cli import CommandError, options_in, ranks
from castwise.graph_rewrite.options import table
from castwise.launch import detection, startup

_MOST_RANKS = 64


def run(arguments: argparse.Namespace) -> int:
    command, variables = python_command(arguments)
    by_rank = _by_rank(arguments.ranks) if arguments.ranks is not None else None
    sys.stdout.flush()
    sys.stderr.flush()
    if by_rank:
        ranks.become_launcher(command, [{**variables, **own} for own in by_rank], arguments.share_network)
    # This process has imported TensorFlow, so a script run in it could no longer configure that.
    os.execve(sys.executable, command, {**os.environ, **variables})


def python_command(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The command line of the script's process, and what it adds to the environment."""
    target = _target(arguments)
    evidence = (
        None
        if TF1
        else detection.of_module(target[1])
        if target[0] == "-m"
        else detection.of_script(target[1])
    )
    settings = {
        "options": _options(arguments),
        "report": _report(arguments.report),
        "tf_api": _tf_api(arguments.tf_api, evidence),
        "uses_npu_device": bool(evidence and evidence.certain and evidence.api == 2),
        "has_tf_keras": importlib.util.find_spec("tf_keras") is not None,
        "has_ranks": arguments.ranks is not None,
        "prefix": sys.prefix,
    }
    path = filter(None, (os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")))
    return [sys.executable, *target], {
        **notices.handed_on(),
        "CASTWISE_RUN": json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(path),
    }


def _by_rank(count: int) -> list[dict[str, str]]:
    """Each rank's own variables: its number, and its share of the machine."""
    if not 1 <= count <= _MOST_RANKS:
        raise CommandError(f"--ranks must be from 1 to {_MOST_RANKS}, not {count}")
    found = len(gpus.visible())
    if 0 < found < count:
        raise CommandError(
            f"{count} ranks need as many GPUs, not {found}; CUDA_VISIBLE_DEVICES= uses the CPU"
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS") or str(max(len(os.sched_getaffinity(0)) // count, 1))
    shared = {"RANK_SIZE": str(count), "TF_NUM_INTRAOP_THREADS": threads, "PYTHONUNBUFFERED": "1"}
    return [
        {
            **shared,
            **dict.fromkeys(("RANK_ID", "DEVICE_ID", "ASCEND_DEVICE_ID"), str(rank)),
            **({"CUDA_VISIBLE_DEVICES": listed[rank].strip()} if found else {}),
        }
        for rank in range(count)
    ]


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
    chosen = options_in(arguments)
    given = {key: getattr(arguments, key) for key in table.KEYS if getattr(arguments, key) is not None}
    names_mode = "precision_mode" in given or "precision_mode_v2" in given
    keywords = {
        **given,
        "precision_mode": chosen.precision_mode if names_mode else None,
        "precision_mode_v2": None,
        **{key: os.path.abspath(given[key]) for key in table.FILE_KEYS if given.get(key)},
    }
    if given.get("policy", "").lstrip().startswith("{"):
        keywords["policy"] = given["policy"]
    return {key: value for key, value in keywords.items() if value}


def _report(path: str | None) -> str | None:
    if path is None:
        return None
    # Better now than after hours of training.
    try:
        files.check_writable(path or ".")
    except OSError as error:
        raise CommandError(f"cannot write the report {path!r}: {error.strerror}") from None
    return os.path.abspath(path)


def _tf_api(given: int | None, evidence: detection.Evidence | None) -> int | None:
    if TF1 and given == 2:
        raise CommandError("--tf-api 2 needs TensorFlow 2, but this Python has TensorFlow 1")
    if TF1 or given:
        return given
    if evidence and evidence.api == 1:
        notices.info(f"{evidence.what}, so the script's `tf` is tf.compat.v1; --tf-api 2 turns that off")
    return evidence.api if evidence else None
