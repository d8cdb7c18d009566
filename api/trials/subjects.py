"""Turns a model, a function or a graph's tensors into a GraphDef with its data, gradients included."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base.keras import keras_model
from castwise.base.tf import internals
from castwise.graph_rewrite.graph import graph_state
from castwise.graph_rewrite.graph.marks import CLAIMED, SETTLED

from . import captures

v1 = tf.compat.v1
_SCOPE = "castwise_compare"


class Ends(NamedTuple):
    """Tensors' names, by the labels that the report gives them."""

    outputs: dict[str, str]
    gradients: dict[str, str]
    # The placeholder that the loss is multiplied by.
    scale: str
    loss: str


@dataclass
class Subject:
    name: str
    graph_def: GraphDef
    ends: Ends
    feeds: dict[str, Any]
    # What the graph's variables and tables hold, by node name.
    state: graph_state.State
    is_model: bool = False

    @property
    def loss(self) -> str:
        return self.ends.loss

    @property
    def fetches(self) -> list[str]:
        return [*self.ends.outputs.values(), *self.ends.gradients.values()]


def of(given: Any, sample_inputs: Any, targets: Any) -> Subject:
    is_model = hasattr(given, "fit") and hasattr(given, "call")
    if targets is not None and not is_model:
        raise TypeError(
            "targets are for a Keras model; a function takes them as an argument and returns its loss"
        )
    if is_model:
        subject = _of_model(given, sample_inputs, targets)
    elif callable(given):
        function = getattr(given, "python_function", given)
        arguments = tuple(sample_inputs) if isinstance(sample_inputs, (tuple, list)) else (sample_inputs,)
        subject = _traced(function, arguments, getattr(function, "__name__", type(function).__name__), None)
    elif tf.nest.flatten(given) and all(map(_is_graph_tensor, tf.nest.flatten(given))):
        subject = _of_tensors(given, sample_inputs)
    else:
        raise TypeError(
            f"expected a function, a Keras model or a graph's tensors, not {type(given).__name__}"
        )
    if any(SETTLED in node.attr for node in graph_state.all_nodes(subject.graph_def)):
        raise ValueError(
            f"castwise has already lowered a part of {subject.name}, so there is no float32 to compare "
            "with; call the plain functions in it, not their castwise.function or compiled forms"
        )
    # The comparison's own mode is the one to try, also where a function has one that lowered nothing.
    for node in graph_state.all_nodes(subject.graph_def):
        if CLAIMED in node.attr:
            del node.attr[CLAIMED]
    return subject


def _is_graph_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not internals.is_eager(value)


def _of_model(model: Any, inputs: Any, targets: Any) -> Subject:
    if targets is not None and not getattr(model, "loss", None):
        raise ValueError(f"targets need a loss: compile the model {model.name!r} with one, or leave them out")

    def step(x: Any, y: Any) -> Any:
        predictions = model(x, training=True)
        return _Trained(keras_model.compiled_loss(model, x, y, predictions), predictions)

    if targets is None:
        subject = _traced(lambda x: model(x, training=False), (inputs,), model.name, model)
    else:
        subject = _traced(step, (inputs, targets), model.name, model)
    subject.is_model = True
    return subject


class _Trained(NamedTuple):
    loss: Any
    output: Any


def _traced(function: Callable[..., Any], arguments: tuple, name: str, model: Any) -> Subject:
    leaves = tf.nest.flatten(arguments)
    # Fed, not embedded, so that the planner knows as little about the data as it will in use.
    arrays = {i: _array(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, (np.ndarray, tf.Tensor))}
    in_session = not tf.executing_eagerly()
    outer = v1.get_default_graph()
    ends = []

    @tf.autograph.experimental.do_not_convert
    def packed(tensors: Sequence[tf.Tensor]) -> Any:
        fed = dict(zip(arrays, tensors))
        return tf.nest.pack_sequence_as(arguments, [fed.get(i, leaf) for i, leaf in enumerate(leaves)])

    @tf.autograph.experimental.do_not_convert
    def finish(results: Any, scale: tf.Tensor, tape: tf.GradientTape) -> None:
        if in_session:
            variables = (
                model.trainable_weights if model is not None else outer.get_collection("trainable_variables")
            )
            ends.append(_ends(results, scale, variables, tf.gradients))
            return
        variables = model.trainable_weights if model is not None else tape.watched_variables()
        ends.append(_ends(results, scale, variables, lambda ys, xs, seeds: tape.gradient(ys, xs, seeds)))

    def traced(scale: tf.Tensor, *tensors: tf.Tensor) -> None:
        with tf.GradientTape(watch_accessed_variables=not in_session) as tape:
            results = function(*packed(tensors))
        finish(results, scale, tape)

    specs = [tf.TensorSpec(array.shape, _dtype(array)) for array in arrays.values()]
    # 1.15 takes the graph apart once the function is collected.
    concrete = tf.function(traced).get_concrete_function(tf.TensorSpec([]), *specs)
    graph = concrete.graph
    session = v1.get_default_session()
    if in_session and session is None and model is not None:
        session = v1.keras.backend.get_session()
    graph_def, feeds, state = captures.detach(graph, session)
    feeds.update({tensor.name: array for tensor, array in zip(graph.inputs[1:], arrays.values())})
    return Subject(name, graph_def, ends[-1], feeds, state)


def _array(sample: Any) -> np.ndarray:
    if _is_graph_tensor(sample):
        raise TypeError(f"sample_inputs must hold data, such as NumPy arrays, not the tensor {sample.name!r}")
    if isinstance(sample, np.ndarray):
        return sample.astype(np.float32) if sample.dtype == np.float64 else sample
    return np.asarray(sample)


def _dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype)


def _of_tensors(tensors: Any, feed_dict: Any) -> Subject:
    if not isinstance(feed_dict, dict):
        raise TypeError(f"with tensors, sample_inputs must be a feed dict, not {type(feed_dict).__name__}")
    graph = tf.nest.flatten(tensors)[0].graph
    feeds = {graph.as_graph_element(key).name: value for key, value in feed_dict.items()}
    collections = ["trainable_variables", "while_context", "cond_context"]
    with graph.as_default():
        exported = v1.train.export_meta_graph(collection_list=collections)
    # The gradients go into a copy: the user's graph may be finalized.
    with tf.Graph().as_default() as copy:
        v1.train.import_meta_graph(exported)
        results = tf.nest.map_structure(lambda tensor: copy.get_tensor_by_name(tensor.name), tensors)
        scale = v1.placeholder(tf.float32, [], name=f"{_SCOPE}_scale")
        ends = _ends(results, scale, v1.trainable_variables(), tf.gradients)
    needed = [*ends.outputs.values(), *ends.gradients.values(), ends.scale, *feeds]
    graph_def = graph_state.pruned(copy.as_graph_def(), needed)
    return Subject("graph", graph_def, ends, feeds, captures.state_of(graph_def, graph))


def _ends(
    results: Any, scale: tf.Tensor, variables: Sequence[Any], differentiate: Callable[..., Any]
) -> Ends:
    outputs = _labelled(results)
    if not outputs:
        raise ValueError("there is nothing to compare: the function returns no tensor")
    floats = [tensor for tensor in outputs.values() if tensor.dtype == tf.float32]
    with tf.name_scope(_SCOPE):
        if floats and floats[0] is next(iter(outputs.values())) and floats[0].shape.ndims == 0:
            loss, floats, seeds = "the loss", floats[:1], [scale]
        else:
            loss, seeds = "a stand-in loss", [_random_direction(tensor) * scale for tensor in floats]
    gradients = []
    if floats and variables:
        try:
            # 1.15 gives a tape's ops no scope, and the planner knows gradients by theirs.
            with tf.name_scope("gradients"):
                gradients = differentiate(floats, list(variables), seeds)
        except LookupError as error:
            loss = str(error).splitlines()[0]
            variables = []
    labelled: dict[str, tf.Tensor] = {}
    for variable, gradient in zip(variables, gradients):
        label = getattr(variable, "path", variable.name.rpartition(":")[0])
        if gradient is not None:
            labelled[f"{label} #{len(labelled)}" if label in labelled else label] = gradient
    if not labelled and loss in ("the loss", "a stand-in loss"):
        loss = "no float32 result depends on a trainable variable"
    with tf.name_scope(_SCOPE):
        return Ends(_fetchable(outputs), _fetchable(labelled), scale.name, loss)


def _random_direction(output: tf.Tensor) -> tf.Tensor:
    """The gradient of a mean with random weights. A plain mean of probabilities would have none."""
    return tf.random.stateless_normal(tf.shape(output), (1, 2)) / tf.cast(tf.size(output), tf.float32)


def _labelled(value: Any, label: str = "") -> dict[str, tf.Tensor]:
    if isinstance(value, tf.Tensor):
        return {label or "output": value}
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        parts = list((value if isinstance(value, dict) else value._asdict()).items())
    elif isinstance(value, (list, tuple)):
        parts, label = list(enumerate(value)), label or "output"
    else:
        # Sparse and ragged tensors keep their numbers here.
        return _labelled(value.values, label) if hasattr(value, "values") else {}
    nested = (_labelled(part, f"{label}[{key!r}]" if label else str(key)) for key, part in parts)
    return {name: tensor for each in nested for name, tensor in each.items()}


def _fetchable(tensors: dict[str, Any]) -> dict[str, str]:
    # Fetching an op itself would change how it is planned.
    return {label: tf.identity(tf.convert_to_tensor(tensor)).name for label, tensor in tensors.items()}
