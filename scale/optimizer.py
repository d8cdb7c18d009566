"""The public wrapper, and what it offers whichever family of optimizers it wraps."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from castwise import ops
from castwise.base.keras import keras_compat
from castwise.base.tf import tf_compat
from castwise.scale import gradients, managers, replicas, tracking, units
from castwise.scale.managers import LossScaleManager
from castwise.scale.scaler import Scaler, Update

# Saved models name the class by this. Keras 2 would take "LossScaleOptimizer" for its own.
STORED_NAME = "CastwiseLossScaleOptimizer"
# An inner optimizer's attribute. Given gradients, it is a context that has their means, and averages no more.
AVERAGED = "castwise_averaged"


class LossScaleOptimizer(tf_compat.CheckpointedAsInner):
    """Trains with a scaled loss, and skips each update whose gradients are not all finite.

    The result is an optimizer of the same family as `optimizer`: `tf.compat.v1.train`, Keras 2 or Keras 3.
    Attributes that it lacks are read from, and written to, `optimizer`.

    Args:
        optimizer: The optimizer that makes the updates.
        loss_scale_manager: Chooses the scale. By default it starts at 2**15, doubles after 2000 finite
            steps, and halves on every overflow.
        accumulation_steps: Update once per this many calls, with the mean of their gradients.
        master_weights: Update float16 and bfloat16 variables through float32 copies.
    """

    _for_session = False
    # Set by adapters/families.py, since the adapters build on this class.
    _bases_for: Callable[[Sequence[Any]], tuple[type, ...]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A subclass may have other names for its arguments.
        candidates = [*args[:1], *kwargs.values()]
        if not candidates and "_family" in vars(cls):
            return object.__new__(cls)
        return object.__new__(concrete_class(vars(cls).get("_public", cls), cls._bases_for(candidates)))

    def __init__(
        self,
        optimizer: Any,
        loss_scale_manager: LossScaleManager | None = None,
        *,
        accumulation_steps: int = 1,
        master_weights: bool = True,
    ) -> None:
        if isinstance(optimizer, LossScaleOptimizer):
            raise ValueError("`optimizer` is a LossScaleOptimizer already: use it as it is.")
        manager = (
            managers.default_manager() if loss_scale_manager is None else managers.own(loss_scale_manager)
        )
        vars(self).update(
            _inner=optimizer,
            _manager=manager,
            _steps=managers.count("accumulation_steps", accumulation_steps),
            _masters=bool(master_weights),
            _scaler=None,
        )
        self._adopt()

    @property
    def inner_optimizer(self) -> Any:
        return self._inner

    @property
    def loss_scale_manager(self) -> LossScaleManager:
        return self._manager

    @property
    def accumulation_steps(self) -> int:
        return self._steps

    @property
    def loss_scale(self) -> tf.Tensor:
        """The current scale."""
        self._latest()
        return self._manager.get_loss_scale()

    @property
    def last_step_finite(self) -> tf.Tensor:
        """False if the latest update was skipped."""
        return self._latest().skips.last_finite()

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many updates have been skipped."""
        return self._latest().skips.total()

    # The names that Keras 2's and Keras 3's own wrappers have.

    @property
    def dynamic(self) -> bool:
        return self._manager.is_dynamic

    @property
    def initial_scale(self) -> float:
        return float(self._manager.get_config()["init_loss_scale" if self.dynamic else "loss_scale"])

    @property
    def dynamic_growth_steps(self) -> int | None:
        return self._manager.get_config().get("incr_every_n_steps")

    @property
    def dynamic_counter(self) -> Any:
        """The variable that counts finite steps in a row, or None for a fixed scale."""
        return self._latest().variables.get("good_steps")

    step_counter = dynamic_counter

    @property
    def dynamic_scale(self) -> Any:
        """The variable that holds the scale, or a tensor if that is fixed or belongs to a session."""
        variable = self._latest().variables.get("loss_scale")
        if variable is None or tf_compat.session_graph() is not None:
            return self.loss_scale
        unit = units.ScaleUnit(1, self._manager, kind=units.Kind.SCALE, manager=self._manager)
        for copy in replicas.local(variable):
            tracking.mark(copy.handle, lambda _: unit)
            # The unit keeps the variable alive, and so would have eager ops watched for ever.
            weakref.finalize(self, tracking.mark, copy.handle, lambda _: units.PLAIN).atexit = False
        return variable

    def check_finite(self, grads: Iterable[Any]) -> tf.Tensor:
        return ops.all_finite(grads)

    @tf_compat.untranslated
    def scale_loss(self, loss: Any) -> Any:
        """The loss to differentiate, in float32 or wider. A callable gives a callable."""
        if callable(loss):
            return lambda: self.scale_loss(loss())
        return self._bound().scale_loss(loss)

    def get_scaled_loss(self, loss: Any) -> Any:
        """Keras 2's name for `scale_loss`."""
        return self.scale_loss(loss)

    @tf_compat.untranslated
    def get_unscaled_gradients(self, grads: Iterable[Any]) -> list[Any]:
        """The true gradients, for a loop that clips or inspects them before `apply_gradients`."""
        return self._bound().unscale(list(grads))

    def get_master_weights(self, variables: Iterable[Any]) -> list[tf.Tensor]:
        """Each variable's value, in float32 where it has a master."""
        masters = self._bound().masters
        return [masters.read(self._unwrap(variable)) for variable in variables]

    def set_master_weights(self, variables: Iterable[Any], values: Iterable[Any]) -> tf.Operation | None:
        """Gives each variable its value, and keeps what 16 bits cannot hold in its master.

        Before the first step, pass all the variables that will be trained, in the order of training.
        """
        variables, values = [self._unwrap(variable) for variable in variables], list(values)
        if len(variables) != len(values):
            raise ValueError(f"Got {len(values)} values for {len(variables)} variables.")
        masters = self._prepare(variables).masters
        targets = [masters.target(variable) for variable in variables]
        tensors = [tf.convert_to_tensor(value) for value in values]
        for variable, tensor in zip(variables, tensors):
            if not variable.shape.is_compatible_with(tensor.shape):
                raise ValueError(
                    f"{variable.name} has shape {variable.shape}, but its value has {tensor.shape}."
                )
        seeded = [
            replicas.assign(t, tf.cast(value, t.dtype.base_dtype)) for t, value in zip(targets, tensors)
        ]
        with tf_compat.after(seeded):
            return tf_compat.group(seeded, masters.publish(variables))

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """The wrapper of a `tf.keras` optimizer whose `get_config` gave `config`."""
        return tf.keras.utils.get_custom_objects()[STORED_NAME].from_config(config, custom_objects)

    # What a family may override.

    def _adopt(self) -> None:
        """Checks the inner optimizer, at the end of `__init__`."""

    def _unwrap(self, variable: Any) -> Any:
        """The `tf.Variable` behind `variable`."""
        return tf_compat.whole(variable)

    def _agreed(self, finite: tf.Tensor) -> tf.Tensor:
        """Whether the gradients are finite in every process that must skip a step along with this one."""
        return finite

    def _track(self, variables: dict[str, Any]) -> None:
        # The inner optimizer carries them, so that its own keys are the same with and without the wrapper.
        # tf.Module keeps restored values until their variables exist.
        holder = self._holder
        for key, variable in variables.items():
            if vars(holder).get(key) is not variable:
                setattr(holder, key, variable)

    # What families build on.

    def _bound(self) -> Scaler:
        """The scaler of the graph being built."""
        if self._scaler is None or not self._scaler.state.is_current():
            with self._strategy_scope():
                scaler = Scaler(self._manager, self._steps, self._masters, self._for_session)
            with tf.init_scope():
                vars(self).update(_scaler=scaler, _holder=tf.Module(name="loss_scaling"), _known={})
                self._track(scaler.variables)
                tf_compat.track(self._inner, self._holder, "loss_scaling")
        return self._scaler

    def _latest(self) -> Scaler:
        scaler = self._scaler or self._bound()
        scaler.skips.report()
        return scaler

    def _prepare(self, variables: Sequence[Any]) -> Scaler:
        """Creates the masters and accumulators of `variables`."""
        scaler = self._bound()
        with self._strategy_scope():
            scaler.build([self._unwrap(variable) for variable in variables])
        self._known.update((id(self._unwrap(variable)), variable) for variable in variables)
        with tf.init_scope():
            self._track(scaler.variables)
        return scaler

    def _target(self, variable: Any) -> Any:
        """What the inner optimizer updates in place of `variable`."""
        plain = self._unwrap(variable)
        target = self._scaler.masters.target(plain)
        return variable if target is plain and not isinstance(variable, tf.Variable) else target

    def _for_inner(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The inner optimizer's own keywords, with masters in lists of variables such as `decay_var_list`."""
        return {
            name: [self._target(item) if id(self._unwrap(item)) in self._known else item for item in value]
            if isinstance(value, (list, tuple)) and all(hasattr(item, "assign") for item in value)
            else value
            for name, value in keywords.items()
        }

    def _step(
        self, pairs: Sequence[tuple[Any, Any]], apply: Any, apply_fused: Any = None
    ) -> tuple[Any, tf.Tensor]:
        """One step. `apply` takes the pairs for the inner optimizer, and `apply_fused` two more arguments."""
        if all(grad is None for grad, _ in pairs):
            raise ValueError(f"No gradients provided for any variable: {[v.name for _, v in pairs]}.")
        if self._steps > 1:
            # Another call of this round may have had gradients for the others.
            given = {id(self._unwrap(variable)) for _, variable in pairs}
            pairs = [*pairs, *((None, variable) for key, variable in self._known.items() if key not in given)]
        grads, variables = zip(*pairs)
        targets = [self._target(variable) for variable in variables]
        types = [self._unwrap(target).dtype.base_dtype for target in targets]

        def paired(grads: Sequence[Any]) -> list[tuple[Any, Any]]:
            return list(zip(map(gradients.cast, grads, types), targets))

        update = Update(
            variables=[self._unwrap(variable) for variable in variables],
            names=[getattr(v, "path", None) or v.name.rsplit(":", 1)[0] for v in variables],
            apply=lambda grads: apply(paired(grads)),
            apply_fused=apply_fused and (lambda grads, *rest: apply_fused(paired(grads), *rest)),
            agreed=self._agreed,
        )
        # An optimizer that averages over processes cannot do so in the branch that one of them may skip.
        averaged = vars(self._inner).get(AVERAGED, contextlib.nullcontext)
        with averaged(grads) as means:
            return self._scaler.step(means, update)

    def _strategy_scope(self) -> Any:
        return replicas.scope_of(keras_compat.strategy_of(self._inner))

    # The wrapper never runs its base optimizer's constructor. Whatever the base's methods and
    # `tf.train.Checkpoint` look for, they find in the inner optimizer.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_inner" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and "_inner" in vars(self) and _belongs_to(self._inner, name):
            setattr(self._inner, name, value)
        else:
            object.__setattr__(self, name, value)


def _belongs_to(inner: Any, name: str) -> bool:
    return name.startswith("_self_") or hasattr(inner, name)


def concrete_class(public: type, bases: tuple[type, ...]) -> type:
    """Joins `LossScaleOptimizer`, or a subclass of it, to a family's adapter and base optimizer."""
    own = () if public is LossScaleOptimizer else (public,)
    return keras_compat.joined(
        STORED_NAME, (*own, *bases), __doc__=public.__doc__, _public=public, _family=bases
    )


def forwarded(name: str) -> Any:
    """A method of the base optimizer that the inner optimizer may have overridden."""

    def method(self: LossScaleOptimizer, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._inner, name)(*args, **kwargs)

    method.__name__ = name
    return method
