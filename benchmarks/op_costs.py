"""Times matrix ops and casts on this machine, and writes the table that `auto`'s cost model reads.

    python benchmarks/op_costs.py graph_rewrite/tables/cpu-bf16.json [--device GPU] [--dtype float16]

For each kind of op and each type it fits: microseconds = fixed + per GFLOP + per million elements
read and written. It prints every measurement beside the fit.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from absl.flags import argparse_flags

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf

from castwise.base import files
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.analysis.shapes.inputs import Inputs
from castwise.graph_rewrite.devices import cost_table, onednn
from castwise.graph_rewrite.graph import sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph

v1 = tf.compat.v1
# Ops in a row within one run, so that the session's own time does not count.
REPEATS = 8

# Rows, terms of each sum, columns.
PRODUCTS = (
    *((1, 768, 3072), (8, 768, 3072), (32, 32, 32), (64, 64, 64), (128, 128, 128), (32, 256, 256)),
    *((128, 32, 2048), (128, 512, 2048), (512, 128, 2048), (1024, 768, 3072), (1024, 768, 2), (4096, 64, 64)),
)
BATCHED_PRODUCTS = ((96, 128, 64, 128), (64, 32, 64, 32), (32, 256, 256, 64))
# Batch, side, channels in, channels out, side of the filter, stride.
CONVOLUTIONS = (
    *((32, 28, 64, 64, 3, 1), (64, 32, 3, 48, 3, 1), (16, 28, 192, 32, 1, 1), (16, 56, 16, 96, 1, 1)),
    *((16, 7, 512, 512, 3, 1), (16, 28, 128, 256, 3, 2), (16, 7, 960, 160, 1, 1), (2, 8, 8, 8, 3, 1)),
)
DEPTHWISE = (
    *((16, 28, 192, 1, 3, 1), (16, 56, 32, 1, 3, 1), (16, 7, 960, 1, 3, 1), (16, 14, 480, 1, 5, 1)),
    *((16, 56, 96, 1, 3, 2), (16, 14, 576, 1, 3, 2), (16, 28, 96, 1, 7, 1), (2, 8, 16, 1, 3, 1)),
    *((16, 3, 960, 1, 3, 1), (16, 6, 384, 1, 3, 1)),
)
CASTS = (1024, 65536, 524288, 4194304)

# Builds one op of the given type, from a function that makes an operand of a given shape.
Case = Callable[[Callable[..., Any]], Any]


def convolutions(
    stem: str, batch: int, side: int, inner: int, outer: int, width: int, stride: int
) -> list[Case]:
    image, kernel = (batch, side, side, inner), (width, width, inner, outer)
    result = (batch, *[-(-side // stride)] * 2, outer if stem == "Conv2D" else inner * outer)

    def op(suffix: str, **operands: Any) -> Any:
        return getattr(tf.raw_ops, stem + suffix)(**operands, strides=[1, stride, stride, 1], padding="SAME")

    return [
        lambda new: op("", input=new(*image), filter=new(*kernel)),
        lambda new: op("BackpropInput", input_sizes=image, filter=new(*kernel), out_backprop=new(*result)),
        lambda new: op("BackpropFilter", input=new(*image), filter_sizes=kernel, out_backprop=new(*result)),
    ]


def product(*lengths: int) -> Case:
    *batch, rows, terms, columns = lengths
    return lambda new: tf.matmul(new(*batch, rows, terms), new(*batch, terms, columns))


def cast(elements: int, narrow: str) -> Case:
    def build(new: Callable[..., Any]) -> Any:
        x = new(elements)
        return tf.cast(x, narrow if x.dtype == tf.float32 else tf.float32)

    return build


def cases(narrow: str) -> Iterator[Case]:
    yield from itertools.starmap(product, (*PRODUCTS, *BATCHED_PRODUCTS))
    for stem, shapes in (("Conv2D", CONVOLUTIONS), ("DepthwiseConv2dNative", DEPTHWISE)):
        for shape in shapes:
            yield from convolutions(stem, *shape)
    yield from (cast(elements, narrow) for elements in CASTS)


def chain(case: Case, dtype: str) -> Any:
    """The last of several copies of the op, each of which waits for the one before."""
    operands: list[Any] = []

    def new(*shape: int) -> Any:
        with tf.control_dependencies(None):
            operands.append(
                v1.Variable(tf.cast(tf.random.normal(shape), dtype), use_resource=True).read_value()
            )
        return operands[-1]

    op = case(new).op
    for _ in range(REPEATS - 1):
        again = itertools.cycle(operands)
        with tf.control_dependencies([op]):
            op = case(lambda *_, again=again: next(again)).op
    return op


def measure(case: Case, dtypes: tuple[str, str], device: str, rounds: int) -> tuple[Any, list[float]]:
    """The op as the pass sees it, and its median microseconds in each type, taken in turns."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph, tf.device(f"/device:{device}:0"), v1.Session(
        config=config
    ) as session:
        ops = [chain(case, dtype) for dtype in dtypes]
        # Fetching one element waits for a GPU to finish.
        runs = [session.make_callable(tf.reshape(op.outputs[0], [-1])[0]) for op in ops]
        session.run(v1.global_variables_initializer())
        seconds: list[list[float]] = [[], []]
        for _ in range(1 + rounds):
            for run, taken in zip(runs, seconds):
                start = time.perf_counter()
                run()
                taken.append(time.perf_counter() - start)
    body = Body(Graph(graph.as_graph_def().node, {}), {})
    node = Program((), Inputs(())).analyse(body).graph.by_name[ops[0].name]
    return node, [statistics.median(taken[1:]) / REPEATS * 1e6 for taken in seconds]


def fit(terms: np.ndarray, times: np.ndarray) -> list[float]:
    """The coefficients, none negative, with the least squared relative error."""
    scaled, best = terms / times[:, None], []
    for used in itertools.product((False, True), repeat=terms.shape[1]):
        coefficients = np.linalg.lstsq(scaled * used, np.ones(len(times)), rcond=None)[0] * used
        if (coefficients >= 0).all():
            best.append((np.sum((scaled @ coefficients - 1) ** 2), coefficients.tolist()))
    return [float(f"{abs(value):.3g}") for value in min(best)[1]]


def operands(node: Any) -> str:
    return " and ".join(
        "x".join(map(str, tensor.shape)) for tensor in node.inputs if tensor.node.op != "Const"
    )


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=("CPU", "GPU"), default="CPU")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    dtypes, measured = ("float32", arguments.dtype), {}
    for case in cases(arguments.dtype):
        node, times = measure(case, dtypes, arguments.device, arguments.rounds)
        if arguments.device == "CPU" and onednn.lacks_good_kernel(node):
            print(f"Left out, as castwise avoids it: {node.op} of {operands(node)}", end=", ")
            print(f"{times[1] / times[0]:.1f} times float32's time")
            continue
        measured.setdefault(cost_table.kind_of(node), []).append((node, times))

    costs = {}
    print("\n| Kind | Operands | float32, µs | fit | 16 bits, µs | fit |\n|---|---|---|---|---|---|")
    for kind, rows in measured.items():
        terms = np.array([cost_table.terms(sizes.flops(node) or 0, sizes.traffic(node)) for node, _ in rows])
        wide, narrow = (fit(terms, np.array([times[i] for _, times in rows])) for i in (0, 1))
        costs[kind] = {"float32": wide, "16-bit": narrow}
        for (node, times), row in zip(rows, terms):
            figures = (times[0], row @ wide, times[1], row @ narrow)
            print(f"| {kind} | {operands(node)} | {' | '.join(f'{figure:.0f}' for figure in figures)} |")

    cpu = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    hardware = f"{len(os.sched_getaffinity(0))} cores of an {cpu}"
    if arguments.device == "GPU":
        hardware = tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[0])[
            "device_name"
        ]
    source = f"benchmarks/op_costs.py in {arguments.dtype}, on {hardware}, with TensorFlow {tf.__version__}"
    lines = ",\n".join(f"    {json.dumps(kind)}: {json.dumps(cost)}" for kind, cost in costs.items())
    files.write_atomically(
        arguments.table, f'{{\n  "source": {json.dumps(source)},\n  "costs": {{\n{lines}\n  }}\n}}\n'
    )


if __name__ == "__main__":
    main()
