"""How long the pass takes as graphs grow: a chain of residual layers, and functions that call each other."""

from __future__ import annotations

import logging
import time

import tensorflow.compat.v1 as tf
from absl.flags import argparse_flags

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


def nested(depth: int) -> tf.GraphDef:
    """Each function has a layer, and calls the next. Python cannot trace that deep."""
    graph, float32 = chain(1), tf.float32.as_datatype_enum
    graph.versions.producer = 134
    for level in range(depth):
        function = graph.library.function.add()
        function.signature.name = f"f{level}"
        function.signature.input_arg.add(name="x", type=float32)
        function.signature.output_arg.add(name="y", type=float32)
        function.node_def.add(name="product", op="MatMul", input=["x", "x"]).attr["T"].type = float32
        if level:
            function.node_def.add(name="call", op=f"f{level - 1}", input=["product:product:0"])
        function.ret["y"] = "call:y:0" if level else "product:product:0"
    graph.node.add(name="out", op=f"f{depth - 1}", input=[graph.node[0].name])
    return graph


def seconds(graph: tf.GraphDef) -> float:
    start = time.perf_counter()
    castwise.rewrite(graph, precision_mode="allow_mix_precision", target="cpu")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    logging.getLogger("castwise").setLevel(logging.ERROR)
    seconds(chain(100))
    print("Seconds per 10,000 nodes:\n")
    print("| nodes | small tensors | large tensors, with the memory stage |\n|---|---|---|")
    for size in parser.parse_args().sizes:
        cells = [f"{seconds(chain(size, width)) * 10_000 / size:.2f}" for width in (64, 512)]
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
    print("\n| nested functions | seconds |\n|---|---|")
    for depth in (15, 30, 60, 120):
        print(f"| {depth} | {seconds(nested(depth)):.2f} |", flush=True)


if __name__ == "__main__":
    main()
