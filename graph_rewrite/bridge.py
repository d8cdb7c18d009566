"""The Python end of the Grappler optimizer in ops/csrc/bridge.cc."""

from __future__ import annotations

import atexit
import ctypes
import dataclasses
import functools
import re
import sys
import threading
import traceback
from typing import Any, Callable, Iterable, NamedTuple, TypeVar

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import OptimizerOptions
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from castwise.base import notices
from castwise.base.tf import internals, tapes
from castwise.ops import loader

from . import history
from .devices import switches
from .devices.device import Machine
from .graph.linking import original_name
from .graph.view import Graph, node_name
from .options import checked
from .options.findings import Findings
from .pipeline import rewrite_graph
from .plan import Plan
from .rewrite.builder import Builder
from .stages import OwnOps

T = TypeVar("T")
NAME = "CastwiseOptimizer"
ALIAS = "NpuOptimizer"
# What a function that is rewritten at trace time carries in its name.
TAG = re.compile(r"_cw[0-9a-f]{8}")
# The ops of the fusion library. Its others have names that begin with one of these.
FUSION_OPS = ("CastwiseFused", "CastwiseAttention", "CastwiseMatMul")
# All the ops of ours that stages write.
STAGE_OPS = (*FUSION_OPS, "CastwiseRound")
_our_names = {NAME}
# The beginnings of the names of this process's devices.
OWN_TASKS = {"/job:localhost/"}


class Caller(NamedTuple):
    """What a thread that runs a checked graph has to tell the pass, should TensorFlow prepare the graph."""

    findings: Findings | None
    # Takes each plan, which it may announce.
    adopt: Callable[[Plan], None]


# By the thread's identifier.
_callers: dict[int, Caller] = {}

_BUFFER = (ctypes.c_void_p, ctypes.c_size_t)
_Pass = ctypes.CFUNCTYPE(None, *_BUFFER * 3, ctypes.c_void_p)


@functools.lru_cache(maxsize=None)
def register() -> ctypes.CDLL:
    """Builds the optimizer if need be and makes it known to Grappler; raises `loader.BuildError`."""
    library = loader.bridge()
    library.castwise_register.restype = library.castwise_reply.restype = ctypes.c_bool
    library.castwise_reply.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)
    python = ctypes.pythonapi
    library.castwise_attach(
        _on_graph, python.PyGILState_Check, python.PyEval_SaveThread, python.PyEval_RestoreThread
    )
    atexit.register(library.castwise_detach)
    library.castwise_register(NAME.encode())
    if not _real_adapter_is_loaded() and library.castwise_register(ALIAS.encode()):
        _our_names.add(ALIAS)
    else:
        notices.info(f"{ALIAS} is left to Ascend's adapter; name {NAME} to use castwise")
    return library


def register_or_warn() -> bool:
    """Whether Grappler has the optimizer. Importing must work without a compiler."""
    instead = (
        f"sessions cannot be rewritten, and a hand-written config entry that names {NAME} or {ALIAS} RUNS IN "
        "FLOAT32. Functions and Keras steps are rewritten as they are traced, and use only stock ops"
    )
    return bool(loader.or_warn(register, instead))


def run_for(caller: Caller, action: Callable[..., T], *args: Any) -> T:
    """Calls `action`, and plans any graph that this thread prepares meanwhile for `caller`."""
    thread = threading.get_ident()
    outer, _callers[thread] = _callers.get(thread), caller
    try:
        return action(*args)
    finally:
        if outer:
            _callers[thread] = outer
        else:
            del _callers[thread]


def answers_to(name: str) -> bool:
    return name in _our_names


def _real_adapter_is_loaded() -> bool:
    modules = (sys.modules.get(name) for name in ("npu_bridge", "npu_device"))
    return any(module and not module.__name__.startswith("castwise") for module in modules)


@_Pass
def _on_graph(
    graph: int, graph_size: int, entry: int, entry_size: int, facts: int, facts_size: int, reply: int
) -> None:
    try:
        if not graph_size:
            raise ValueError("the graph is empty, or larger than protobuf's limit of 2 GB")
        graph_def = GraphDef.FromString(ctypes.string_at(graph, graph_size))
        rewritten = _optimize(
            graph_def,
            RewriterConfig.CustomGraphOptimizer.FromString(ctypes.string_at(entry, entry_size)),
            NodeDef.FromString(ctypes.string_at(facts, facts_size)),
        )
        if rewritten is not graph_def:
            serialized = rewritten.SerializeToString()
            if not register().castwise_reply(reply, serialized, len(serialized)):
                raise ValueError("TensorFlow could not parse the rewritten graph")
    except Exception:
        # An exception cannot cross into TensorFlow, and a fault of ours should not end a training run.
        notices.warn(f"the pass failed, so this graph runs unchanged, in float32:\n{traceback.format_exc()}")


def _optimize(graph_def: GraphDef, entry: RewriterConfig.CustomGraphOptimizer, facts: NodeDef) -> GraphDef:
    feeds, fetches, gpus = (
        [text.decode() for text in facts.attr[key].list.s]
        for key in ("feeds", "fetches", "gpu_architectures")
    )
    try:
        chosen = checked.from_parameter_map(entry.parameter_map)
    except (ValueError, TypeError, OSError) as error:
        return _failing(graph_def, fetches, f"castwise: {error}")
    # The built-in passes may have removed a fed node that nothing needs.
    present = {node.name for node in graph_def.node}
    feeds, fetches = ([n for n in names if node_name(n) in present] for names in (feeds, fetches))
    name = "session graph" if facts.name == "tf_graph" else readable(original_name(facts.name))
    machine = Machine(chosen.target, gpus)
    # The config may have been written by hand, or changed since.
    if "optimizer_options" in facts.attr:
        switch = OptimizerOptions.FromString(facts.attr["optimizer_options"].s)
        clusters = switches.clusters_on(machine.device(), switch)
        if chosen.xla and not clusters:
            notices.warn_once("the config entry says xla=on, but the config's global_jit_level does not")
        # Op determinism may have been turned on since `auto` chose to cluster.
        bars = clusters and checked.clusters_unasked(entry.parameter_map) and internals.is_deterministic()
        chosen = dataclasses.replace(chosen, xla=clusters and not bars, bars_clusters=bars)
    caller = _callers.get(facts.attr["thread"].i % 2**64)
    if caller:
        chosen = dataclasses.replace(chosen, findings=caller.findings)
    taped, ops = tapes.of(original_name(facts.name)), own_ops(graph_def.node)
    rewritten, plan = rewrite_graph(graph_def, chosen, feeds, fetches, name, machine, ops, taped=taped)
    (history.collect if chosen.quiet else caller.adopt if caller else history.announce)(plan)
    return rewritten


def readable(function_name: str) -> str:
    """A traced function's name without what TensorFlow and we have added to it."""
    return re.sub(r"^(__inference)?_+|(_\d+)+$", "", TAG.sub("", function_name))


def own_ops(nodes: Iterable[NodeDef]) -> OwnOps:
    """None unless the nodes run in this process. Another one of a cluster may not have loaded our ops."""
    own = tuple(OWN_TASKS)
    is_local = all("/job:" not in node.device or node.device.startswith(own) for node in nodes)
    return loads if is_local else None


def loads(op: str) -> bool:
    """Loads an op of ours, and says whether it may be used."""
    if op in FUSION_OPS:
        is_loaded = loader.or_warn(loader.fusion, "leaving attention and cheap ops unfused, which is slower")
        return bool(is_loaded and (op != "CastwiseMatMul" or loader.matmul_loops()))
    return bool(loader.or_warn(loader.kernels, "using only stock ops, which is slower"))


def _failing(graph_def: GraphDef, fetches: list[str], message: str) -> GraphDef:
    """The graph behind a failing assertion. TensorFlow would only log an error that we returned."""
    graph, fetched = Graph(graph_def.node, {}), set(map(node_name, fetches))
    build = Builder(graph)
    build.device = re.sub(r"device:\w+:\d+", "device:CPU:0", graph_def.node[0].device)
    # Assert prints a quote with a backslash before it.
    text = build.constant(re.sub("['\"]", "`", message).encode(errors="replace"), types_pb2.DT_STRING)
    name = build.fresh("castwise/bad_options")
    build.op("Assert", build.constant(False, types_pb2.DT_BOOL), [text], name=name, summarize=1)
    for node in graph:
        if node.name in fetched or (not node.proto.input and node.op != "_Arg"):
            build.edit(node.name).input.append(f"^{name}")
    return GraphDef(node=build.nodes(), library=graph_def.library, versions=graph_def.versions)
