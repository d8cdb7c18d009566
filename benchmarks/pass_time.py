"""How long the pass takes as graphs grow: a chain of residual layers, as deep as it is large."""

from __future__ import annotations

import argparse
import logging
import time

import tensorflow.compat.v1 as tf

import castwise


def chain(size: int, width: int = 64) -> tf.GraphDef:
    """Written as protos, since Python's graph builder would take far longer than the pass."""
    graph = tf.GraphDef()

    def add(op: str, *inputs: str, shape: tuple[int, ...] = ()) -> str:
        node = graph.node.add(name=f"layer{len(graph.node) // 8}/{op}{len(graph.node)}", op=op, input=inputs)
        node.attr["dtype" if shape else "T"].type = tf.float32.as_datatype_enum
        if shape:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        return node.name

    x = add("Placeholder", shape=(width, width))
    while len(graph.node) < size:
        h = add("MatMul", x, add("VariableV2", shape=(width, width)))
        h = add("Relu", add("BiasAdd", h, add("VariableV2", shape=(width,))))
        x = add("Softmax", add("Tanh", add("AddV2", x, h)))
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    logging.getLogger("castwise").setLevel(logging.ERROR)
    castwise.rewrite(chain(100), precision_mode="allow_mix_precision")
    print("Seconds per 10,000 nodes:\n")
    print("| nodes | small tensors | large tensors, with the memory stage |\n|---|---|---|")
    for size in parser.parse_args().sizes:
        cells = []
        for width in (64, 512):
            graph = chain(size, width)
            start = time.perf_counter()
            castwise.rewrite(graph, precision_mode="allow_mix_precision")
            cells.append(f"{(time.perf_counter() - start) * 10_000 / size:.2f}")
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
