"""A SavedModel, of TensorFlow 1 or 2, as one graph and its weights.

What is written has no object graph: Python's loader would take the float32 functions from there.
The loaders of both versions read that older form, with its signatures and assets.
"""

from __future__ import annotations

import shutil
import uuid
from pathlib import Path
from typing import Iterable, Iterator

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from castwise.base import notices
from castwise.graph_rewrite.analysis.memory import buffers
from castwise.graph_rewrite.graph import graph_state, opinfo, sizes
from castwise.graph_rewrite.graph.view import Names, node_name

from . import freezing
from .model import WITH_WEIGHTS, Model, ModelError, check_loads, check_ops, check_size, failing_as, parse
from .weights import Weights

FILE_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_ASSET_COLLECTION = "saved_model_assets"
_ASSET_FOLDERS = ("assets", "assets.extra")


def read(folder: Path, whole: bool = False) -> Model:
    """Reads a SavedModel. With `whole`, weights that one graph could not hold are refused unread."""
    original = _meta_graph(folder)
    described = _description(original)
    if not described.signature_def:
        raise ModelError("it has no signatures; save it with `signatures=`, or with Keras's `model.export`")
    signatures = {key: _tensors(sig.outputs.values()) for key, sig in sorted(described.signature_def.items())}
    inputs = [name for sig in described.signature_def.values() for name in _tensors(sig.inputs.values())]
    inputs += [asset.tensor_info.name for asset in described.asset_file_def]
    outputs = [name for names in signatures.values() for name in names]
    for asset in described.asset_file_def:
        if not (folder / "assets" / asset.filename).exists():
            raise ModelError(f"its asset {asset.filename!r} is missing")

    setup = _init_ops(original)
    needed, weights = [*inputs, *outputs, *setup], Weights()
    with failing_as("its graph is damaged"):
        graph_def = graph_state.pruned(original.graph_def, needed)
        check_ops(graph_def)
        if whole:
            check_size(_variable_bytes(graph_def), WITH_WEIGHTS)
        state = _restored(original, graph_def, folder)
        graph_def = freezing.frozen(graph_def, state, needed, weights)
    init = _add_init_op(graph_def, state, setup, weights)
    # Python's loader fails on an init signature that reads assets, in a model without an object graph.
    described.collection_def[_INIT_COLLECTIONS[0]].node_list.value.append(init)
    assets = {Path(name): folder / name for name in _ASSET_FOLDERS if (folder / name).is_dir()}
    return Model(graph_def, inputs, [*outputs, init], described, signatures, assets, weights)


def write(model: Model, graph_def: GraphDef, folder: Path) -> None:
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[model.meta_graph])
    [meta_graph] = saved.meta_graphs
    meta_graph.graph_def.CopyFrom(graph_def)
    (folder / "variables").mkdir(parents=True)
    with failing_as("its variables cannot be saved"):
        model.weights.save(meta_graph, folder / "variables" / "variables")
    check_size(saved.ByteSize(), "the converted graph")
    check_loads(meta_graph.graph_def)
    (folder / FILE_NAMES[0]).write_bytes(saved.SerializeToString(deterministic=True))
    for name, source in model.assets.items():
        shutil.copytree(source, folder / name)


def _meta_graph(folder: Path) -> MetaGraphDef:
    file = next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)
    if file is None:
        raise ModelError(f"this folder holds no {FILE_NAMES[0]}, so it is not a SavedModel")
    saved = SavedModel()
    if not parse(file, saved, as_text=file.suffix == ".pbtxt") or not saved.meta_graphs:
        raise ModelError(f"{file.name} is truncated, or is not a SavedModel's")
    if len(saved.meta_graphs) == 1:
        return saved.meta_graphs[0]
    by_tags = {",".join(sorted(meta.meta_info_def.tags)): meta for meta in saved.meta_graphs}
    if "serve" not in by_tags:
        raise ModelError(f"none of its graphs has just the tag 'serve': {'; '.join(by_tags)}")
    serving = by_tags.pop("serve")
    notices.warn(f"only the graph tagged 'serve' is used, not those tagged {'; '.join(by_tags)}")
    return serving


def _description(original: MetaGraphDef) -> MetaGraphDef:
    """The tags, signatures and assets."""
    described = MetaGraphDef(asset_file_def=original.asset_file_def)
    described.meta_info_def.tags.extend(original.meta_info_def.tags)
    described.meta_info_def.tensorflow_version = tf.__version__
    for key, signature in original.signature_def.items():
        if not key.startswith("__saved_model_"):
            described.signature_def[key].CopyFrom(signature)
    if not described.asset_file_def and _ASSET_COLLECTION in original.collection_def:
        packed = original.collection_def[_ASSET_COLLECTION].any_list.value
        described.asset_file_def.extend(AssetFileDef.FromString(asset.value) for asset in packed)
    return described


def _tensors(infos: Iterable[TensorInfo]) -> list[str]:
    def names(info: TensorInfo) -> Iterator[str]:
        yield info.name
        yield from (name for _, name in info.coo_sparse.ListFields())
        yield from _tensors(info.composite_tensor.components)

    return sorted(name for info in infos for name in names(info) if name)


def _init_ops(original: MetaGraphDef) -> list[str]:
    if _INIT_SIGNATURE in original.signature_def:
        return _tensors(original.signature_def[_INIT_SIGNATURE].outputs.values())
    key = next((key for key in _INIT_COLLECTIONS if key in original.collection_def), None)
    return list(original.collection_def[key].node_list.value) if key else []


def _variable_bytes(graph_def: GraphDef) -> int:
    """A lower bound on the variables' size. `buffers.bytes_of` would guess at open sizes."""
    return sum(
        sizes.product(max(dim.size, 0) for dim in node.attr["shape"].shape.dim)
        * buffers.item_size(node.attr["dtype"].type)
        for node in graph_def.node
        if node.op in opinfo.VARIABLES
    )


def _restored(original: MetaGraphDef, used: GraphDef, folder: Path) -> graph_state.State:
    """What the checkpoint puts in the variables and tables of `used`."""
    saver = original.saver_def
    holders = [node for node in used.node if node.op in (*opinfo.VARIABLES, *graph_state.MUTABLE_TABLES)]
    if not holders or not saver.restore_op_name:
        return {}
    restoring = graph_state.pruned(original.graph_def, [saver.restore_op_name])
    # The others are filled by the init op, as the paths of assets are.
    present = {node.name for node in restoring.node}
    with tf.Graph().as_default() as graph, failing_as("its variables cannot be restored"):
        tf.import_graph_def(restoring, name="")
        readers = graph_state.readers(graph, [node for node in holders if node.name in present])
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(allow_soft_placement=True)) as session:
            session.run(
                saver.restore_op_name, {saver.filename_tensor_name: str(folder / "variables" / "variables")}
            )
            return dict(session.run(readers))


def _add_init_op(graph_def: GraphDef, state: graph_state.State, setup: list[str], weights: Weights) -> str:
    """Adds an op that runs `setup`, and fills the variables and tables that could not become constants."""
    names = Names(node.name for node in graph_def.node)
    holders = [node for node in graph_def.node if node.op in (*opinfo.VARIABLES, *graph_state.TABLES)]
    # Python's loader would let any two models in a process share what has one name.
    suffix, steps = f"_{uuid.uuid4().hex}".encode(), list(setup)
    for holder in holders:
        holder.attr["shared_name"].s = (holder.attr["shared_name"].s or holder.name.encode()) + suffix
        if holder.name in state:
            steps.append(_add_writer(graph_def, holder, state, names, weights))
    waits = [f"^{node_name(step)}" for step in steps]
    return str(graph_def.node.add(name=names.fresh("castwise/init"), op="NoOp", input=waits).name)


def _add_writer(
    graph_def: GraphDef, holder: NodeDef, state: graph_state.State, names: Names, weights: Weights
) -> str:
    def constant(index: int, dtype: int) -> str:
        node = graph_def.node.add(name=names.fresh(f"{holder.name}/saved"))
        weights.make_constant(node, state[holder.name][index], dtype)
        return str(node.name)

    writer = graph_state.writer(holder, names.fresh(f"{holder.name}/fill"), constant)
    graph_def.node.extend([writer])
    return str(writer.name)
