"""`castwise convert`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from castwise import model_files
from castwise.base import notices
from castwise.cli import models
from castwise.graph_rewrite.graph import graph_state
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16
from castwise.graph_rewrite.stages.weights import decide


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The result runs in plain TensorFlow. {models.LIMIT}"
    models.add_arguments(parser)
    parser.add_argument(
        "output", type=Path, help="a new folder; for a frozen graph a new file, text if it ends in .pbtxt"
    )
    parser.add_argument(
        "--weights",
        choices=(FLOAT16, BFLOAT16),
        help="store every weight that fits in this type, lowered or not",
    )


def run(arguments: argparse.Namespace) -> int:
    with models.one_line_errors():
        model_files.check_destination(arguments.model, arguments.output)
        if arguments.report and arguments.report.resolve() == arguments.output.resolve():
            raise model_files.ModelError(f"{arguments.output} cannot be both the output and the report")
        model, options, (graph_def, plan) = models.planned(arguments)
        decide.store_once(graph_def)
        if arguments.weights:
            fed = set(map(graph_state.node_name, model.inputs))
            edits = decide.narrow(graph_def, arguments.weights, options.policy, fed)
            plan = dataclasses.replace(plan, edits=(*plan.edits, *edits))
        model_files.write(model, graph_def, arguments.output)
        if arguments.report:
            plan.save(arguments.report)

    print(plan)
    before, after = (models.size(_bytes(path)) for path in (arguments.model, arguments.output))
    print(f"Wrote {arguments.output}: {after}, from {before}")
    if not plan.lowered:
        notices.warn(
            f"{arguments.output} still computes as the input does, because nothing was lowered: "
            f"{plan.why_unchanged}. {models.advice(plan, options)}".strip()
        )
    elif not options.target:
        print(f"It is planned for this machine, {plan.device}. If it will run on another, pass --target.")
    return 0


def _bytes(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
