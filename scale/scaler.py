"""One training step under loss scaling, for any family of optimizers."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise import ops
from castwise.base.tf import tf_compat
from castwise.base.tf.tf_compat import after
from castwise.scale import gradients, replicas, skips, tracking, units
from castwise.scale.companions import Accumulators, Masters
from castwise.scale.ledger import Ledger
from castwise.scale.managers import LossScaleManager
from castwise.scale.state import State


@dataclasses.dataclass
class Update:
    """What a step may update, and how the inner optimizer does it. A variable's gradient may be None."""

    variables: Sequence[Any]
    names: Sequence[str]
    # Applies unscaled gradients. Every replica calls it with its own, and it sums them.
    apply: Callable[[Sequence[Any]], Any]
    # Takes scaled gradients, the inverse scale and the finite flag, and unscales and skips by itself.
    apply_fused: Callable[[Sequence[Any], tf.Tensor, tf.Tensor], Any] | None = None
    # Turns this process's finite flag into that of all that train together.
    agreed: Callable[[tf.Tensor], tf.Tensor] = lambda finite: finite
    # Of this replica's loss, if that is known.
    loss_finite: tf.Tensor | None = None


class Scaler:
    """Scales, unscales, accumulates and skips. It belongs to one graph, or to the eager context."""

    def __init__(
        self, manager: LossScaleManager, accumulation_steps: int, masters: bool, session: bool
    ) -> None:
        self._manager = manager
        self._accumulation_steps = accumulation_steps
        self._keeps_masters = masters
        self._ledger = Ledger(manager)
        # Each replica's latest loss, until its step.
        self._losses: dict[int, tf.Tensor] = {}
        self._has_scaled = False
        self._shared = manager.bind(session)
        self.state = State(session)
        self.skips = skips.Skips(self.state, accumulation_steps > 1)
        self.masters = Masters(self.state)
        self._accumulators = Accumulators(self.state)
        if accumulation_steps > 1:
            self.state.add_counters("accumulated_steps")
        self.state.finish()

    @property
    def variables(self) -> dict[str, Any]:
        """Everything that a checkpoint must keep, by its stored name."""
        return {**self._shared.variables, **self.state.variables}

    def build(self, variables: Sequence[Any]) -> None:
        if self._accumulation_steps > 1:
            self._accumulators.check_in_time(variables)
        if self._keeps_masters:
            self.masters.build(variables)
        if self._accumulation_steps > 1:
            self._accumulators.build(variables)
        with tf.init_scope():
            self.state.finish()

    def scale_loss(self, loss: Any) -> tf.Tensor:
        loss, self._has_scaled = gradients.widen(loss), True
        # Scaling a constant only reads the scale.
        if tf.executing_eagerly() or (tf_compat.in_function() and tf.get_static_value(loss) is None):
            self._losses[replicas.index()] = loss
        return self._ledger.scaled(loss)

    def after_watching(self, loss: Any, grads: Sequence[Any]) -> list[Any]:
        """Makes a session's gradients depend on a finite check of their loss."""
        if (
            self.state.graph is None
            or tf_compat.in_function()
            or tf.distribute.has_strategy()
            or callable(loss)
        ):
            return list(grads)
        with after(self.skips.watch(gradients.widen(loss))):
            return [gradients.map_values(tf.identity, grad) for grad in grads]

    def unscale(self, grads: Sequence[Any]) -> list[Any]:
        scales, self._has_scaled = self._ledger.to_unscale(grads), True
        return _unscaled(self._widen(grads), scales)

    def step(self, grads: Sequence[Any], update: Update) -> tuple[Any, tf.Tensor]:
        """Returns the step's ops and whether this replica's gradients are finite. Every replica calls it."""
        self._check_strategy()
        scales = self._ledger.to_apply(grads)
        self._check_scaled(scales, update.variables)
        loss = self._losses.pop(replicas.index(), None)
        if loss is not None and tf_compat.is_from_here(loss):
            update = dataclasses.replace(update, loss_finite=skips.is_finite(loss))
        grads = self._widen(grads)
        present = [scale for scale, grad in zip(scales, grads) if grad is not None]
        scale = present[0] if all(other is present[0] for other in present) else None
        if scale is None:
            grads = _unscaled(grads, scales)

        if update.apply_fused and self._accumulation_steps == 1 and not tf.distribute.has_strategy():
            fused = update.apply_fused
            inverse = tf.constant(1.0) if scale is None else 1 / scale
            # The kernel flushes the inverse of 2**127 to zero, which would zero every update in silence.
            finite = update.agreed(ops.updates.scaled_finite(grads, inverse) & (inverse >= 2.0**-126))
            verdict = self._verdict(finite)
            applied = self._on_masters(update, lambda: fused(grads, inverse, verdict))
            return (applied, self._record(verdict, grads, update)), finite

        grads, finite = (
            (grads, ops.all_finite(grads)) if scale is None else ops.unscale_and_check(grads, scale)
        )
        finite = update.agreed(finite)
        if scale is not None:
            _mark(grads, units.PLAIN)
        if self._accumulation_steps > 1:
            done = replicas.together(lambda totals: self._accumulate(totals, update), replicas.total(grads))
        else:
            done = replicas.together(
                lambda agreed, unscaled: self._apply_or_skip(replicas.local(agreed)[0], unscaled, update),
                replicas.everywhere(finite),
                grads,
            )
        return done, finite

    def _apply_or_skip(
        self, finite: tf.Tensor, grads: Sequence[Any], update: Update, idle: Sequence[tuple[Any, Any]] = ()
    ) -> Any:
        """Updates the variables if `finite`. Each variable in `idle` keeps its value if its flag is true."""

        def apply() -> Any:
            targets = [(self.masters.target(variable), flag) for variable, flag in idle]
            kept = [tf.raw_ops.Snapshot(input=target.read_value()) for target, _ in targets]
            with after(kept):
                applied = replicas.run(update.apply, grads)
            with after(applied):
                return applied, [
                    replicas.assign(target, tf.compat.v2.where(flag, value, target.read_value()))
                    for (target, flag), value in zip(targets, kept)
                ]

        verdict = self._verdict(finite)
        applied = tf_compat.run_if(verdict, lambda: self._on_masters(update, apply))
        return tf_compat.group(applied, self._record(verdict, grads, update))

    def _accumulate(self, totals: Sequence[Any], update: Update) -> Any:
        sums = self._accumulators
        given = {id(v): replicas.local(total)[0] for v, total in zip(update.variables, totals)}
        summed = [variable for variable in update.variables if sums.key(variable)]
        sums.note_step()
        # The update is in a branch, where later ops cannot read the scale that it replaces.
        self._ledger.before_update()

        def flush() -> Any:
            # An overflow in any part is still there in the sum. The inner optimizer will add up the replicas.
            share = 1 / (self._accumulation_steps * replicas.count())
            means = {id(variable): sums.read(variable) * share for variable in summed}
            # A variable without a gradient now may have had one earlier in the round.
            absent = [variable for variable in summed if given[id(variable)] is None]
            idle = [(variable, tf.reduce_all(tf.equal(means[id(variable)], 0))) for variable in absent]
            if tf.executing_eagerly():
                means.update((id(variable), None) for variable, flag in idle if flag)
                idle = []
            grads = [means.get(id(variable)) for variable in update.variables]
            # One tensor handed to all replicas would be counted once.
            copies = replicas.run(lambda: [gradients.map_values(tf.identity, grad) for grad in grads])
            with after(self._apply_or_skip(ops.all_finite(grads), copies, update, idle)):
                return [sums.clear(variable) for variable in summed]

        added = [sums.add(v, given[id(v)]) for v in summed if given[id(v)] is not None]
        position = (self.state.read("accumulated_steps") + 1) % self._accumulation_steps
        with after(added, self.state.write({"accumulated_steps": position})):
            return tf_compat.group(tf_compat.run_if(tf.equal(position, 0), flush))

    def _on_masters(self, update: Update, apply: Callable[[], Any]) -> Any:
        with after(self.masters.refresh(update.variables)):
            applied = apply()
        with after(applied):
            return applied, self.masters.publish(update.variables)

    def _record(self, finite: tf.Tensor, grads: Sequence[Any], update: Update) -> Any:
        at_floor = self._manager.at_floor()
        self._ledger.before_update()
        with after(at_floor):
            adjusted = self._manager.update_loss_scale(finite)
        return adjusted, self.skips.record(finite, at_floor, grads, update.names, update.loss_finite)

    def _verdict(self, finite: tf.Tensor) -> tf.Tensor:
        return finite if self._manager.enable_overflow_check else tf.constant(True)

    def _widen(self, grads: Sequence[Any]) -> list[Any]:
        # Unscaling in 16 bits would lose the very values that scaling saved.
        wanted = self._keeps_masters or self._accumulation_steps > 1
        return [gradients.widen(grad) if wanted else grad for grad in grads]

    def _check_scaled(self, scales: Sequence[Any], variables: Sequence[Any]) -> None:
        is_unused = self._manager.scales and not self._has_scaled and all(scale is None for scale in scales)
        if is_unused and any(variable.dtype.base_dtype == tf.float16 for variable in variables):
            raise RuntimeError(
                "The loss behind these gradients was not scaled, so small ones of float16 variables have "
                "become zero. Differentiate optimizer.scale_loss(loss), or ask for a loss scale of 1."
            )

    def _check_strategy(self) -> None:
        if tf.distribute.in_cross_replica_context():
            raise RuntimeError("Apply gradients in each replica: call the step with strategy.run.")
        extended = tf.distribute.get_strategy().extended
        if replicas.count() > 1 and not all(map(extended.variable_created_in_scope, self.variables.values())):
            raise ValueError(
                "The loss scale was created outside the distribution strategy that now uses it. Create the "
                "optimizer and its loss scale manager under strategy.scope()."
            )


def _unscaled(grads: Sequence[Any], scales: Sequence[tf.Tensor | None]) -> list[Any]:
    results = list(grads)
    for scale in {id(scale): scale for scale in scales if scale is not None}.values():
        positions = [position for position, own in enumerate(scales) if own is scale]
        quotients = ops.unscale_and_check([grads[position] for position in positions], scale)[0]
        _mark(quotients, units.UNSCALED)
        for position, quotient in zip(positions, quotients):
            results[position] = quotient
    return results


def _mark(grads: Sequence[Any], unit: units.ScaleUnit) -> None:
    for grad in grads:
        if grad is not None:
            tracking.mark(gradients.values_of(grad), lambda _: unit)
