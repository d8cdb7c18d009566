"""Where oneDNN's bfloat16 kernels are switched off, missing, broken or tens of times slower than float32."""

from __future__ import annotations

import os

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Node

# The limits on its instructions that take something from castwise. It ignores a name that it does not know.
WITHOUT_BFLOAT16 = (
    *("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2"),
    *("AVX512_MIC", "AVX512_MIC_4OPS", "AVX512_CORE", "AVX512_CORE_VNNI"),
)
WITHOUT_AMX = ("AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX10_1_512", "AVX10_2", "AVX10_2_512")
# On few channels, the depthwise kernel never returns for a wider filter.
_WIDEST_DEPTHWISE_FILTER = 14
# Groups that do not fill a vector fall to a reference kernel, at some fifty times float32's time.
_CHANNELS_PER_VECTOR = 16


def isa_limit() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def lacks_good_kernel(node: Node) -> bool:
    """What could hang is judged by static shapes, and so refused where they are unknown."""
    if node.op not in opinfo.CONVOLUTIONS:
        return False
    to_input, to_filter = node.op in opinfo.CONV_INPUT_GRADIENTS, node.op in opinfo.CONV_FILTER_GRADIENTS
    if (to_input or to_filter) and node.attr("padding").s == b"EXPLICIT":
        return True
    kernel = (node.outputs[0] if to_filter else node.inputs[1]).shape
    if not kernel or len(kernel) < 3 or min(kernel) < 0:
        return True
    *window, depth, _ = kernel
    if node.op not in opinfo.DEPTHWISE:
        channels = _channels(node, to_input)
        if channels == depth or (channels is None and depth > 1):
            return False
        # With one channel in each group, a convolution runs as a depthwise one.
        if depth > 1:
            return depth % _CHANNELS_PER_VECTOR != 0
    if window[-1] > _WIDEST_DEPTHWISE_FILTER:
        return True
    # A reference kernel again, at ten to sixty times float32's time.
    return to_input and max(node.attr("strides").list.i, default=1) > 1


def _channels(node: Node, to_input: bool) -> int | None:
    image = node.outputs[0] if to_input else node.inputs[0]
    shape, layout = image.shape if image.guessed else image.shape_hint, node.attr("data_format")
    channels = shape[1 if layout and layout.s.startswith((b"NC", b"CHANNELS_FIRST")) else -1] if shape else -1
    return channels if channels >= 0 else None
