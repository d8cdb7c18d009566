"""The error of castwise and of TensorFlow's own pass on graphs that op lists get wrong (TensorFlow 2)."""

from __future__ import annotations

import argparse
import logging
import os
from typing import Any

# TensorFlow's float16 pass is for GPUs; this makes it rewrite a CPU's ops in the same way.
os.environ["TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_SIMULATE_GPU"] = "true"

import hazard_graphs
import numpy as np
import tensorflow.compat.v1 as tf

import castwise


def peer(switch: str) -> tf.ConfigProto:
    config = tf.ConfigProto()
    rewriter = config.graph_options.rewrite_options
    setattr(rewriter, switch, rewriter.ON)
    return config


def run(fetches: Any, feeds: dict, config: tf.ConfigProto) -> Any:
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        return session.run(fetches, feeds)


def cell(fetches: Any, feeds: dict, config: tf.ConfigProto, reference: Any) -> str:
    try:
        error = hazard_graphs.error(run(fetches, feeds, config), reference)
    except tf.errors.OpError:
        return "**fails**"
    if not np.isfinite(error):
        return "**NaN or inf**"
    if error < 1e-6:
        return "as float32"
    return f"{error:.2%}" if error < 0.03 else f"**{error:.0%}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="add the other spellings of each kind")
    hazards = {**hazard_graphs.MAIN, **(hazard_graphs.VARIANTS if parser.parse_args().all else {})}
    logging.getLogger("castwise").setLevel(logging.ERROR)
    configs = {
        "castwise float16": castwise.session_config("allow_mix_precision"),
        "TensorFlow float16": peer("auto_mixed_precision"),
        "castwise bfloat16": castwise.session_config("allow_mix_precision_bf16"),
        "TensorFlow bfloat16": peer("auto_mixed_precision_onednn_bfloat16"),
    }
    print(f"| Graph | {' | '.join(configs)} |\n{'|---' * (len(configs) + 1)}|")
    for name, hazard in hazards.items():
        with tf.Graph().as_default():
            parts = hazard_graphs.Parts()
            fetches = tf.nest.map_structure(tf.negative, hazard.build(parts))
            reference = run(fetches, parts.feeds, tf.ConfigProto())
            cells = [cell(fetches, parts.feeds, config, reference) for config in configs.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
