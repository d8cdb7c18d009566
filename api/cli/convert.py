"""`castwise convert`."""

from __future__ import annotations

import argparse
from pathlib import Path

from castwise import model_files
from castwise.base import amounts, notices
from castwise.cli import models
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.model_files import staging


def run(arguments: argparse.Namespace) -> int:
    with models.one_line_errors():
        staging.clear(arguments.output.parent)
        model_files.check_destination(arguments.model, arguments.output)
        if arguments.data and arguments.report:
            model_files.check_destination(arguments.data, arguments.report, may_exist=True)
        if arguments.report and arguments.report.resolve() == arguments.output.resolve():
            raise model_files.ModelError(f"{arguments.output} cannot be both the output and the report")
        model, options, (graph_def, plan) = models.planned(arguments, arguments.weights or FLOAT32)
        model_files.write(model, graph_def, arguments.output)
        if arguments.report:
            plan.save(arguments.report)

    print(plan)
    before, after = (amounts.to_text(_bytes(path)) for path in (arguments.model, arguments.output))
    print(f"Wrote {arguments.output}: {after}, from {before}")
    if options.xla:
        print("It is planned for XLA's auto-clustering, which the process that serves it must turn on.")
    if not plan.lowered:
        notices.warn(
            f"{arguments.output} still computes in float32, because nothing was lowered: "
            f"{plan.why_unchanged}. {models.advice(plan, options)}".strip()
        )
    elif not options.target:
        print(f"It is planned for this machine, {plan.device}. If it will run on another, pass --target.")
    return 0


def _bytes(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
