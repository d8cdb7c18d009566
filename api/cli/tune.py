"""`castwise tune`."""

from __future__ import annotations

import argparse

from castwise import model_files
from castwise.cli import CommandError, models, options_in
from castwise.measure import saved, tuning
from castwise.measure.judges import Judge
from castwise.measure.npz import NpzFile

# A converted model holds only stock ops.
_NOT_IN_FILES = ("attention", "matmuls", "fusion")


def run(arguments: argparse.Namespace) -> int:
    options, name = options_in(arguments), models.name_of(arguments.model)
    with models.one_line_errors():
        for path in filter(None, (arguments.output, arguments.report)):
            for source in (arguments.model, arguments.data):
                model_files.check_destination(source, path, may_exist=True)
        if arguments.report and arguments.output and arguments.report.resolve() == arguments.output.resolve():
            raise CommandError(f"{arguments.output} cannot be both the output and the report")
        try:
            judge = Judge(arguments.judge, arguments.tolerance)
            data = NpzFile(arguments.data)
            model = model_files.read(arguments.model, arguments.outputs, whole=True)
            subject = saved.subject_of(model, name, data, arguments.signature, arguments.batch_size)
            result = tuning.run(lambda: subject, options, judge, arguments.budget, False, _NOT_IN_FILES)
        except ValueError as error:
            raise CommandError(error) from None
        print(result)
        if arguments.report and result.plan:
            result.plan.save(arguments.report)
        if not result.ok:
            return 1
        if arguments.output:
            result.save(arguments.output)
            print(f"Wrote {arguments.output}. Pass it to convert or run with --policy.")
        else:
            print("To keep these settings, pass --output FILE.")
    return 0
