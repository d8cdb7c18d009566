"""Turns a model, a function or a graph's tensors into a GraphDef with its data, gradients included."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base.keras import keras_model
from castwise.base.tf import internals
from castwise.graph_rewrite.graph import graph_state, naming
from castwise.graph_rewrite.graph.marks import PINNED, REWRITTEN
from castwise.graph_rewrite.graph.view import node_name

from . import batches, captures

v1 = tf.compat.v1
_SCOPE = "castwise_compare"
# What the gradients are of, if the first result is a loss.
THE_LOSS = "the loss"


class Endpoints(NamedTuple):
    """The names of a subject's results and gradients, by the labels that the report gives them."""

    outputs: dict[str, str]
    gradients: dict[str, str]
    # The placeholder that the loss is multiplied by.
    scale: str
    loss: str
    # The results as they were returned, with labels in the place of tensors.
    structure: Any = None


@dataclass
class Subject:
    """A self-contained copy of the computation to measure, with its data and its state."""

    name: str
    graph_def: GraphDef
    endpoints: Endpoints
    # Each batch's feeds, and the batch as the user gave it.
    feeds: list[dict[str, Any]]
    batches: Sequence[Any]
    # What the graph's variables and tables hold, by node name, and the ops that fill any others.
    state: graph_state.State
    setup: Sequence[str] = ()
    # The shapes of the first batch, by the names that the user knows.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    is_model: bool = False
    # What to fetch to time it, if not `fetches`: tensors that also wait for its updates of state.
    step: Sequence[str] = ()

    @property
    def loss(self) -> str:
        return self.endpoints.loss

    @property
    def fetches(self) -> list[str]:
        return [*self.endpoints.outputs.values(), *self.endpoints.gradients.values()]


class Workload(NamedTuple):
    """The user's data, and what to compute on it."""

    data: Any
    targets: Any = None
    batch_size: int | None = None
    # Whether to compute gradients. None does where there is a loss.
    gradients: bool | None = None
    # What a list of arrays is, where the callee does not tell: the inputs of one batch, or else batches.
    lists_inputs: bool = False
    # Whether a copy of a model's optimizer applies the gradients.
    updates: bool = False


def of(given: Any, workload: Workload) -> Subject:
    is_model = hasattr(given, "fit") and hasattr(given, "call")
    if workload.targets is not None and not is_model:
        raise TypeError(
            "targets are for a Keras model; a function takes them as an argument and returns its loss"
        )
    if is_model:
        subject = _of_model(given, workload)
    elif callable(given):
        subject = _of_function(getattr(given, "python_function", given), workload)
    elif tf.nest.flatten(given) and all(map(_is_graph_tensor, tf.nest.flatten(given))):
        subject = _of_tensors(given, workload)
    else:
        raise TypeError(
            f"expected a function, a Keras model or a graph's tensors, not {type(given).__name__}"
        )
    return in_float32(subject)


def in_float32(subject: Subject) -> Subject:
    if any(REWRITTEN in node.attr for node in graph_state.all_nodes(subject.graph_def)):
        raise ValueError(
            f"castwise has already lowered a part of {subject.name}, so there is no float32 to compare "
            "with; call the plain functions in it, not their castwise.function or compiled forms"
        )
    # The comparison's own mode is the one to try, also where a function has one that lowered nothing.
    for node in graph_state.all_nodes(subject.graph_def):
        if PINNED in node.attr:
            del node.attr[PINNED]
    return subject


def _is_graph_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not internals.is_eager(value)


def _of_function(function: Callable[..., Any], workload: Workload) -> Subject:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]
    named = [
        param for param in parameters if param.kind in (param.POSITIONAL_ONLY, param.POSITIONAL_OR_KEYWORD)
    ]
    fewest = sum(param.default is param.empty for param in named)
    most = math.inf if any(param.kind is param.VAR_POSITIONAL for param in parameters) else len(named)

    def takes(count: int) -> bool | None:
        return True if count == fewest > 1 else None if fewest <= count <= most else False

    given = batches.read(workload.data, workload.batch_size, takes, workload.lists_inputs)
    arguments = [tuple(batch) if isinstance(batch, (tuple, list)) else (batch,) for batch in given]
    name = getattr(function, "__name__", type(function).__name__)
    return _traced(function, arguments, given, name, None, workload)


def _of_model(model: Any, workload: Workload) -> Subject:
    has_loss, inputs = bool(getattr(model, "loss", None)), getattr(model, "inputs", None)
    if workload.targets is not None and not has_loss:
        raise ValueError(f"targets need a loss: compile the model {model.name!r} with one, or leave them out")

    def takes(count: int) -> bool | None:
        return len(inputs) == count if inputs else None

    def step(x: Any, y: Any, *weights: Any) -> Any:
        predictions = model(x, training=True)
        return _Trained(keras_model.compiled_loss(model, x, y, predictions, *weights), predictions)

    given = batches.read(workload.data, workload.batch_size, takes, workload.lists_inputs, workload.targets)
    # As in `fit`, a dataset's tuples are inputs, targets and weights.
    is_labelled = isinstance(given[0], tuple) and len(given[0]) in (2, 3)
    if is_labelled and workload.targets is None and not batches.is_stream(workload.data):
        fits = takes(len(given[0]))
        is_labelled = not (workload.lists_inputs or not has_loss) if fits is None else not fits
    elif is_labelled and workload.targets is None:
        is_labelled = not (takes(len(given[0])) and not tf.nest.is_nested(given[0][0]) and not has_loss)
    if is_labelled and has_loss and workload.gradients is not False:
        subject = _traced(step, given, given, model.name, model, workload._replace(gradients=True))
    else:
        arguments = [batch[:1] if is_labelled else (batch,) for batch in given]
        subject = _traced(lambda x: model(x, training=False), arguments, given, model.name, model, workload)
    subject.is_model = True
    return subject


class _Trained(NamedTuple):
    loss: Any
    output: Any


def _traced(
    function: Callable[..., Any],
    calls: Sequence[tuple],
    given: Sequence[Any],
    name: str,
    model: Any,
    workload: Workload,
) -> Subject:
    """Traces the function into a subject. `calls` has its arguments for each of the `given` batches."""
    arguments, leaves = calls[0], tf.nest.flatten(calls[0])
    # Fed, not embedded, so that the planner knows as little about the data as it will in use.
    columns = zip(*map(tf.nest.flatten, calls))
    arrays = {index: column for index, column in enumerate(columns) if isinstance(column[0], np.ndarray)}
    in_session = not tf.executing_eagerly()
    outer = v1.get_default_graph()
    gradients, endpoints, updates = workload.gradients, [], []
    optimizer = _copy_of_optimizer(model) if workload.updates and not in_session else None

    @tf.autograph.experimental.do_not_convert
    def packed(tensors: Sequence[tf.Tensor]) -> Any:
        fed = dict(zip(arrays, tensors))
        return tf.nest.pack_sequence_as(arguments, [fed.get(i, leaf) for i, leaf in enumerate(leaves)])

    @tf.autograph.experimental.do_not_convert
    def finish(results: Any, scale: tf.Tensor, tape: tf.GradientTape) -> None:
        # A function that has gradients of its own is a whole step.
        updates.append(any(naming.gradient_scope(op.name) for op in v1.get_default_graph().get_operations()))
        if in_session:
            variables = (
                model.trainable_weights if model is not None else outer.get_collection("trainable_variables")
            )
            endpoints.append(_endpoints(results, scale, variables, tf.gradients, gradients))
            return
        variables = model.trainable_weights if model is not None else tape.watched_variables()
        pairs: list[tuple[Any, Any]] = []

        def differentiate(*arguments: Any) -> list[Any]:
            found = list(tape.gradient(*arguments))
            pairs.extend(pair for pair in zip(found, variables) if pair[0] is not None)
            return found

        endpoints.append(_endpoints(results, scale, variables, differentiate, gradients))
        if optimizer and pairs:
            optimizer.apply_gradients(pairs)
            updates.append(True)

    def traced(scale: tf.Tensor, *tensors: tf.Tensor) -> None:
        with tf.GradientTape(watch_accessed_variables=not in_session and gradients is not False) as tape:
            results = function(*packed(tensors))
        finish(results, scale, tape)

    specs = [tf.TensorSpec(_common_shape(column), _dtype(column[0])) for column in arrays.values()]
    try:
        # 1.15 takes the graph apart once the function is collected.
        concrete = tf.function(traced).get_concrete_function(tf.TensorSpec([]), *specs)
    except (ValueError, tf.errors.OpError) as error:
        raise ValueError(f"{name} cannot be traced on {batches.described(given[0])}: {error}") from error
    graph = concrete.graph
    session = v1.get_default_session()
    if in_session and session is None and model is not None:
        session = v1.keras.backend.get_session()
    graph_def, captured, state = captures.detach(graph, session)
    names = [tensor.name for tensor in graph.inputs[1 : 1 + len(arrays)]]
    feeds = [{**captured, **dict(zip(names, row))} for row in zip(*arrays.values())] or [captured]
    subject = Subject(name, graph_def, endpoints[-1], feeds, given, state, shapes=batches.shapes(given[0]))
    results = list(subject.endpoints.outputs.values()) if updates[-1] else subject.fetches
    subject.step = _as_one_call(graph_def, results, [*graph.control_outputs, *(t.op for t in graph.inputs)])
    return subject


def _as_one_call(graph_def: GraphDef, results: Sequence[str], awaited: Sequence[tf.Operation]) -> list[str]:
    """Adds copies of the results that wait for a function's effects and arguments, and returns their names.

    A session that fetched each effect, or could fetch a result before all feeds are in, would fuse fewer ops.
    """
    nodes = {node.name: node for node in graph_def.node}
    done = graph_def.node.add(name=f"{_SCOPE}_step", op="NoOp", input=[f"^{op.name}" for op in awaited])
    names = [f"{done.name}/result_{index}" for index in range(len(results))]
    for name, result in zip(names, results):
        attributes = {"T": nodes[node_name(result)].attr["T"]}
        graph_def.node.add(name=name, op="Identity", input=[result, f"^{done.name}"], attr=attributes)
    return [f"{name}:0" for name in names]


def _copy_of_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    try:
        return type(optimizer).from_config(optimizer.get_config())  # type: ignore[union-attr]
    # There may be none, or one that cannot describe itself. The step is then timed without its update.
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None


def _common_shape(arrays: Sequence[np.ndarray]) -> list[int | None]:
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(array.shape for array in arrays))]


def _dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype)


def _of_tensors(tensors: Any, workload: Workload) -> Subject:
    graph = tf.nest.flatten(tensors)[0].graph

    def by_name(feed_dict: Any) -> dict[str, np.ndarray]:
        if not isinstance(feed_dict, dict):
            raise TypeError(f"with tensors, the data must be feed dicts, not {type(feed_dict).__name__}")
        fed = {graph.as_graph_element(key): value for key, value in feed_dict.items()}
        return {key.name: np.asarray(value, key.dtype.as_numpy_dtype) for key, value in fed.items()}

    is_one = not (isinstance(workload.data, list) or batches.is_stream(workload.data))
    feeds = batches.read(
        by_name(workload.data) if is_one else map(by_name, workload.data), workload.batch_size
    )
    collections = ["trainable_variables", "while_context", "cond_context"]
    with graph.as_default():
        exported = v1.train.export_meta_graph(collection_list=collections)
    # The gradients go into a copy: the user's graph may be finalized.
    with tf.Graph().as_default() as copy:
        v1.train.import_meta_graph(exported)
        results = tf.nest.map_structure(lambda tensor: copy.get_tensor_by_name(tensor.name), tensors)
        scale = v1.placeholder(tf.float32, [], name=f"{_SCOPE}_scale")
        endpoints = _endpoints(results, scale, v1.trainable_variables(), tf.gradients, workload.gradients)
    needed = [*endpoints.outputs.values(), *endpoints.gradients.values(), endpoints.scale, *feeds[0]]
    graph_def = graph_state.pruned(copy.as_graph_def(), needed)
    shapes = {node_name(name): shape for name, shape in batches.shapes(feeds[0]).items()}
    return Subject(
        "graph", graph_def, endpoints, feeds, feeds, captures.state_of(graph_def, graph), shapes=shapes
    )


def _endpoints(
    results: Any,
    scale: tf.Tensor,
    variables: Sequence[Any],
    differentiate: Callable[..., Any],
    wanted: bool | None,
) -> Endpoints:
    outputs: dict[str, tf.Tensor] = {}
    structure = _labelled(results, outputs)
    if not outputs:
        raise ValueError("there is nothing to compare: the function returns no tensor")
    floats = [tensor for tensor in outputs.values() if tensor.dtype == tf.float32]
    label, first = next(iter(outputs.items()))
    # Hugging Face's loss has the shape [1].
    has_loss = first.dtype == tf.float32 and (first.shape.ndims == 0 or label == "loss")
    with tf.name_scope(_SCOPE):
        if not (has_loss if wanted is None else wanted):
            return Endpoints(_fetchable(outputs), {}, scale.name, "they were not asked for", structure)
        if has_loss:
            loss, floats, seeds = THE_LOSS, [first], [tf.ones_like(first) * scale]
        else:
            loss, seeds = "a stand-in loss", [_random_direction(tensor) * scale for tensor in floats]
    gradients = []
    if floats and variables:
        try:
            # 1.15 gives a tape's ops no scope, and the planner looks for gradients in this one.
            with tf.name_scope("gradient_tape"):
                gradients = differentiate(floats, list(variables), seeds)
        except LookupError as error:
            loss = str(error).splitlines()[0]
            variables = []
    labelled: dict[str, tf.Tensor] = {}
    for variable, gradient in zip(variables, gradients):
        label = getattr(variable, "path", variable.name.rpartition(":")[0])
        if gradient is not None:
            labelled[f"{label} #{len(labelled)}" if label in labelled else label] = gradient
    if not labelled and loss in (THE_LOSS, "a stand-in loss"):
        loss = "no float32 result depends on a trainable variable"
    with tf.name_scope(_SCOPE):
        return Endpoints(_fetchable(outputs), _fetchable(labelled), scale.name, loss, structure)


def _random_direction(output: tf.Tensor) -> tf.Tensor:
    """The gradient of a mean with random weights. A plain mean of probabilities would have none."""
    return tf.random.stateless_normal(tf.shape(output), (1, 2)) / tf.cast(tf.size(output), tf.float32)


def _labelled(value: Any, found: dict[str, tf.Tensor], label: str = "") -> Any:
    """Adds the tensors to `found`, and returns a like structure of their labels."""
    if isinstance(value, tf.Tensor):
        found[label or "output"] = value
        return label or "output"
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        parts = (value if isinstance(value, dict) else value._asdict()).items()
        return {
            key: _labelled(part, found, f"{label}[{key!r}]" if label else str(key)) for key, part in parts
        }
    if isinstance(value, (list, tuple)):
        return [_labelled(part, found, f"{label or 'output'}[{index}]") for index, part in enumerate(value)]
    # Sparse and ragged tensors keep their numbers here.
    return _labelled(value.values, found, label) if hasattr(value, "values") else None


def _fetchable(tensors: dict[str, Any]) -> dict[str, str]:
    # Fetching an op itself would change how it is planned.
    return {label: tf.identity(tf.convert_to_tensor(tensor)).name for label, tensor in tensors.items()}
