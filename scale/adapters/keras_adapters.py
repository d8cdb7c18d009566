"""`LossScaleOptimizer` for the three generations of Keras optimizers."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import patches, tf_compat
from castwise.scale import managers, replicas
from castwise.scale.optimizer import LossScaleOptimizer, forwarded

Pairs = Iterable[Any]


def _shared(name: str) -> Any:
    """A property of Keras's own wrapper, which must lead to the inner optimizer."""
    return property(lambda self: getattr(self._inner, name))


class KerasAdapter(LossScaleOptimizer):
    """What the generations have in common: the config, and weights that list the inner optimizer's first."""

    _keras: Any

    learning_rate = _shared("learning_rate")
    iterations = _shared("iterations")

    def _adopt(self) -> None:
        if isinstance(self._inner, keras_compat.own_wrapper(self._keras)):
            raise ValueError("`optimizer` is Keras's LossScaleOptimizer: pass its `inner_optimizer` instead.")
        if getattr(self._inner, "loss_scale_factor", None) is not None:
            raise ValueError("`optimizer` scales the loss already: create it without `loss_scale_factor`.")
        self._bound()

    def _unwrap(self, variable: Any) -> Any:
        return super()._unwrap(keras_compat.tf_variable(variable))

    def _own_variables(self) -> list[Any]:
        return list(self._latest().variables.values())

    def _scaled_gradients(self, loss: Any, var_list: Any, tape: Any = None, grad_loss: Any = None) -> Any:
        if tape is None and not callable(loss):
            raise ValueError("Pass the `tape` that recorded `loss`, or a callable that computes the loss.")
        tape = tape or tf.GradientTape()
        with tape:
            if callable(loss) and not callable(var_list):
                tape.watch(var_list)
            scaled = self.scale_loss(loss() if callable(loss) else loss)
        variables = tf.nest.flatten(var_list() if callable(var_list) else var_list)
        return list(zip(tape.gradient(scaled, variables, grad_loss), variables))

    def _unscaled(self, pairs: Sequence[Any]) -> list[Any]:
        return list(zip(self.get_unscaled_gradients(grad for grad, _ in pairs), (v for _, v in pairs)))

    def _fused_update(self, pairs: Sequence[Any]) -> Any:
        offer = getattr(self._inner, "scaled_update", None)
        update = offer and offer([self._target(variable) for grad, variable in pairs if grad is not None])
        return update and (lambda pairs, *rest: update(self._without_missing(pairs), *rest))

    def _without_missing(self, pairs: Sequence[Any]) -> list[Any]:
        """Drops the pairs without a gradient, with the warning that the inner optimizer would give."""
        if any(grad is None for grad, _ in pairs):
            keras_compat.warn_of_missing_gradients(self._keras, self._inner, pairs)
        return [pair for pair in pairs if pair[0] is not None]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the weights of a wrapped optimizer, or of a plain one, which leaves the scale as it is."""
        inner = self._inner.variables
        count = len(inner() if callable(inner) else inner)
        own, values = self._own_variables(), weights[count:]
        if len(values) not in (0, len(own)):
            raise ValueError(f"Expected {count} or {count + len(own)} weights, but got {len(weights)}.")
        self._inner.set_weights(weights[:count])
        self._assign(list(zip(own, values)))

    def _assign(self, pairs: Sequence[Any]) -> None:
        for variable, value in pairs:
            replicas.assign(variable, tf.convert_to_tensor(value[...], variable.dtype))

    def get_config(self) -> dict[str, Any]:
        return {
            "optimizer": self._keras.optimizers.serialize(self._inner),
            "loss_scale_manager": managers.serialize(self._manager),
            "accumulation_steps": self._steps,
            "master_weights": self._masters,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        options = dict(config)
        inner = options.pop("optimizer")
        if isinstance(inner, dict):
            inner = cls._keras.optimizers.deserialize(inner, custom_objects=custom_objects)
        return LossScaleOptimizer(inner, managers.deserialize(options.pop("loss_scale_manager")), **options)


class LegacyAdapter(KerasAdapter):
    """For `tf.keras` in TensorFlow 1.15, and `keras.optimizers.legacy`."""

    lr = _shared("lr")
    get_slot = forwarded("get_slot")
    get_slot_names = forwarded("get_slot_names")
    add_slot = forwarded("add_slot")
    _create_or_restore_slot_variable = forwarded("_create_or_restore_slot_variable")
    __getattribute__ = object.__getattribute__

    def _track(self, variables: dict[str, Any]) -> None:
        super()._track(variables)
        for variable in variables.values():
            keras_compat.initialise_in_session(self._keras, variable)

    @tf_compat.untranslated
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        tape: Any = None,
        **kwargs: Any,
    ) -> Any:
        return self.apply_gradients(self._scaled_gradients(loss, var_list, tape, grad_loss), name, **kwargs)

    def _compute_gradients(self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None) -> Any:
        return self._unscaled(self._scaled_gradients(loss, var_list, tape, grad_loss))

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        with loss.graph.as_default():
            grads = self.get_unscaled_gradients(tf.gradients(self.scale_loss(loss), tf.nest.flatten(params)))
            return self._bound().after_watching(loss, grads)

    @tf_compat.untranslated
    def apply_gradients(self, grads_and_vars: Pairs, name: str | None = None, **kwargs: Any) -> Any:
        def apply(unscaled: Sequence[Any]) -> Any:
            clipped = [(self._clip(grad), variable) for grad, variable in unscaled]
            return self._inner.apply_gradients(clipped, name=name, **self._for_inner(kwargs))

        pairs = list(grads_and_vars)
        self._create_all_weights([variable for _, variable in pairs])
        return tf_compat.group(self._step(pairs, apply, self._fused_update(pairs))[0])

    def _clip(self, grad: Any) -> Any:
        # Before 2.4, Keras clips only as it computes gradients, which is too early: they are still scaled.
        inner = self._inner
        if grad is None or hasattr(inner, "_transform_gradients"):
            return grad
        if hasattr(inner, "clipnorm"):
            grad = tf.clip_by_norm(grad, inner.clipnorm)
        if hasattr(inner, "clipvalue"):
            grad = tf.clip_by_value(grad, -inner.clipvalue, inner.clipvalue)
        return grad

    def _create_all_weights(self, var_list: Sequence[Any]) -> None:
        self._prepare(var_list)
        inner = self._inner
        with tf.init_scope(), self._keras.backend.name_scope(inner._name):
            _ = inner.iterations
            inner._create_hypers()
            inner._create_slots([self._target(variable) for variable in var_list])

    def variables(self) -> list[Any]:
        return self.weights

    @property
    def weights(self) -> list[Any]:
        return [*self._inner.weights, *self._own_variables()]

    def get_weights(self) -> list[Any]:
        return self._keras.backend.batch_get_value(self.weights)

    def _assign(self, pairs: Sequence[Any]) -> None:
        self._keras.backend.batch_set_value(pairs)


class ModernAdapter(KerasAdapter):
    """What Keras 3 shares with the optimizers that became the default in Keras 2.11."""

    exclude_from_weight_decay = forwarded("exclude_from_weight_decay")
    save_own_variables = forwarded("save_own_variables")
    load_own_variables = forwarded("load_own_variables")

    def _adopt(self) -> None:
        super()._adopt()
        vars(self)["loss_scaling"] = _store_class(self._keras)(self)

    def build(self, var_list: Sequence[Any]) -> None:
        variables = list(var_list)
        self._prepare(variables)
        if getattr(self._inner, "built", False) or getattr(self._inner, "_built", False):
            return
        targets = [self._target(variable) for variable in variables]
        for variable, target in zip(variables, targets):
            if self._scaler.masters.key(self._unwrap(variable)):
                for optimizer in (self._inner, *getattr(self._inner, "optimizers", ())):
                    keras_compat.share_decay_exclusion(optimizer, variable, target)
        with tf.init_scope(), self._strategy_scope():
            self._inner.build(targets)
        vars(self)["_model_variables"] = variables

    def _apply(self, pairs: Sequence[Any], **kwargs: Any) -> None:
        def apply(unscaled: Sequence[Any]) -> None:
            self._inner.apply_gradients(unscaled, **self._for_inner(kwargs))

        if pairs:
            self.build([variable for _, variable in pairs])
            self._step(pairs, apply, self._fused_update(pairs))

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        with self._on_masters(var_list):
            self._inner.finalize_variable_values([self._target(variable) for variable in var_list])

    @contextlib.contextmanager
    def _on_masters(self, var_list: Iterable[Any]) -> Iterator[None]:
        """Syncs the masters with the model's variables around code that changes the masters."""
        masters, variables = self._latest().masters, [self._unwrap(variable) for variable in var_list]
        masters.refresh(variables)
        yield
        masters.publish(variables)

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that it finds among the attributes, and this one is saved already.
        hidden = ("_inner", "inner_optimizer", "_model_variables", "_known", "_stand_ins")
        # Once `dynamic_scale` has been handed out, eager ops are watched for reads of it.
        return [name for name in super().__dir__() if name not in (*hidden, "dynamic_scale")]


class Keras2Adapter(ModernAdapter):
    lr = _shared("lr")
    aggregate_gradients = forwarded("aggregate_gradients")

    @tf_compat.untranslated
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list[Any]:
        return self._unscaled(self._scaled_gradients(loss, var_list, tape))

    @tf_compat.untranslated
    def minimize(self, loss: Any, var_list: Any, tape: Any = None, **kwargs: Any) -> None:
        self.apply_gradients(self._scaled_gradients(loss, var_list, tape), **kwargs)

    @tf_compat.untranslated
    def apply_gradients(self, grads_and_vars: Pairs, name: str | None = None, **kwargs: Any) -> Any:
        # Before 2.11, the inner optimizer takes no name.
        self._apply(list(grads_and_vars), **({"name": name} if name else {}), **kwargs)
        return self.iterations

    @property
    def variables(self) -> Any:
        inner = self._inner.variables
        if not isinstance(inner, list):
            return lambda: [*inner(), *self._own_variables()]
        # From 2.12 on it is a list that can also be called, as older code does.
        return type(inner)([*inner, *self._own_variables()])


class Keras3Adapter(ModernAdapter):
    stateless_apply = forwarded("stateless_apply")

    def _adopt(self) -> None:
        patches.install(patches.EMA_SWAP, _swapping_masters_too, keras=self._keras)
        super()._adopt()

    def build(self, var_list: Sequence[Any]) -> None:
        for variable in var_list:
            if getattr(variable, "overwrite_with_gradient", False):
                raise ValueError(
                    f"{variable.path} is overwritten by its gradient, which cannot be loss-scaled."
                )
        super().build(var_list)

    def _target(self, variable: Any) -> Any:
        """A Keras variable for the master, with the name, path and constraint of the model's variable."""
        key = self._scaler.masters.key(self._unwrap(variable))
        if not key:
            return super()._target(variable)
        stand_ins = vars(self).setdefault("_stand_ins", {})
        if key not in stand_ins:
            stand_ins[key] = keras_compat.keras_3_stand_in(self._keras, self._scaler.variables[key], variable)
        return stand_ins[key]

    @tf_compat.untranslated
    def apply_gradients(self, grads_and_vars: Pairs) -> Any:
        self._apply(list(grads_and_vars))
        return self._inner._iterations

    @tf_compat.untranslated
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        if trainable_variables is None:
            if not self.built:
                raise ValueError("Pass the variables along with `grads`, or call optimizer.build(variables).")
            trainable_variables = vars(self).get("_model_variables", self._inner._trainable_variables)
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        self._apply(list(zip(grads, variables)))

    @property
    def variables(self) -> list[Any]:
        views = vars(self).setdefault("_views", {})
        for key, variable in self._latest().variables.items():
            if key not in views:
                views[key] = keras_compat.keras_3_variable(self._keras, variable, key)
        return [*self._inner.variables, *views.values()]


def _swapping_masters_too(swap: Callable[[Any], None]) -> Callable[[Any], None]:
    """Makes `SwapEMAWeights` swap the model's variables too, and not only the masters behind the wrapper."""

    def swap_variables(self: Any) -> None:
        optimizer = self.model.optimizer
        is_ours = isinstance(optimizer, ModernAdapter)
        with optimizer._on_masters(optimizer._known.values()) if is_ours else contextlib.nullcontext():
            swap(self)

    return swap_variables


@functools.lru_cache(maxsize=None)
def _store_class(keras: Any) -> type:
    class LossScaling(keras.layers.Layer):
        """The group `optimizer/loss_scaling` of a Keras file, which a plain optimizer does not look at.

        It is a layer because Keras saves only objects of its own classes.
        """

        def __init__(self, optimizer: KerasAdapter) -> None:
            super().__init__(name="loss_scaling", dtype="float32")
            self._stored = lambda: optimizer._scaler.variables

        def save_own_variables(self, store: Any) -> None:
            for key, variable in self._stored().items():
                store[key] = variable.numpy()

        def load_own_variables(self, store: Any) -> None:
            saved = set(store.keys())
            for key, variable in self._stored().items():
                if key in saved:
                    replicas.assign(variable, tf.convert_to_tensor(store[key][...], variable.dtype))

    return LossScaling
