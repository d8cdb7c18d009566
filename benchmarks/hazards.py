"""The error of castwise and of TensorFlow's own pass on graphs that op lists get wrong (TensorFlow 2)."""

from __future__ import annotations

import logging
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

from absl.flags import argparse_flags

# TensorFlow's bfloat16 pass does nothing without oneDNN.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import hazard_graphs
import numpy as np
import tensorflow.compat.v1 as tf

import castwise

HAZARDS = hazard_graphs.ALL
# TensorFlow's float16 pass is for GPUs. Its `_cpu` form applies the same lists to a CPU's ops.
COLUMNS = {
    "castwise float16": "allow_mix_precision",
    "TensorFlow float16": "auto_mixed_precision_cpu",
    "castwise bfloat16": "allow_mix_precision_bf16",
    "TensorFlow bfloat16": "auto_mixed_precision_onednn_bfloat16",
}


def config_for(column: str) -> tf.ConfigProto:
    if column.startswith("castwise"):
        return castwise.session_config(COLUMNS[column])
    config = tf.ConfigProto()
    rewriter = config.graph_options.rewrite_options
    setattr(rewriter, COLUMNS[column], rewriter.ON)
    return config


def run(fetches: Any, feeds: dict, config: tf.ConfigProto) -> Any:
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        return session.run(fetches, feeds)


def cell(name: str, column: str) -> str:
    logging.getLogger("castwise").setLevel(logging.ERROR)
    with tf.Graph().as_default():
        parts = hazard_graphs.Parts()
        # TensorFlow's pass leaves a fetched op alone, so fetch one that comes after.
        fetches = tf.nest.map_structure(tf.negative, HAZARDS[name].build(parts))
        reference = run(fetches, parts.feeds, tf.ConfigProto())
        try:
            error = hazard_graphs.error(run(fetches, parts.feeds, config_for(column)), reference)
        except tf.errors.OpError:
            return "**raises**"
    if not np.isfinite(error):
        return "**NaN or inf**"
    if error < 1e-6:
        return "0"
    return f"{error:.2%}" if error < 0.03 else f"**{error:.0%}**"


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="add the other spellings of each kind")
    names = HAZARDS if parser.parse_args().all else hazard_graphs.MAIN
    print(f"| Graph | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    # A pass may take its process down with it.
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for name in names:
        cells = []
        for column in COLUMNS:
            try:
                cells.append(worker.submit(cell, name, column).result(timeout=120))
            except BrokenProcessPool:
                cells.append("**crashes**")
                worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
