"""Trains two float32 models on Fashion-MNIST, each with and without castwise, and compares them.

Runs on TensorFlow 1.15 and 2.x. All that differs between the runs is in `session_for` and `minimize`.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any, Callable

import idx_data
import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import castwise


def session_for(precision_mode: str | None) -> tf.Session:
    config = tf.ConfigProto()
    if precision_mode:
        entry = config.graph_options.rewrite_options.custom_optimizers.add()
        entry.name = "CastwiseOptimizer"
        entry.parameter_map["precision_mode"].s = precision_mode.encode()
    return tf.Session(config=config)


def minimize(loss: tf.Tensor, optimizer: Any, loss_scaling: bool) -> tuple[tf.Operation, Any]:
    if loss_scaling:
        manager = castwise.ExponentialUpdateLossScaleManager(
            init_loss_scale=2**32, incr_every_n_steps=1000, decr_every_n_nan_or_inf=2, decr_ratio=0.5
        )
        optimizer = castwise.LossScaleOptimizer(optimizer, manager)
    return optimizer.minimize(loss), optimizer


def softmax_regression(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Any]:
    weights, bias = tf.Variable(tf.zeros([784, 10])), tf.Variable(tf.zeros([10]))
    scores = tf.nn.softmax(tf.matmul(images, weights) + bias)
    losses = -tf.reduce_sum(tf.one_hot(labels, 10) * tf.log(tf.clip_by_value(scores, 1e-8, 1.0)), axis=1)
    return scores, tf.reduce_mean(losses), tf.train.GradientDescentOptimizer(0.01)


def wide_network(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Any]:
    random = np.random.RandomState(0)
    x, widths = images, [784, 1024, 1024, 1024, 10]
    for fan_in, width in zip(widths, widths[1:]):
        weights = tf.Variable(random.normal(0, np.sqrt(2 / fan_in), [fan_in, width]), dtype=tf.float32)
        x = tf.nn.bias_add(tf.matmul(x, weights), tf.Variable(tf.zeros([width])))
        x = x if width == 10 else tf.nn.relu(x)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x))
    return x, loss, tf.train.MomentumOptimizer(0.03, momentum=0.9)


class Run:
    """One model in one precision, in a graph and a session of its own."""

    def __init__(
        self, model: Callable[..., Any], mode: str | None = None, loss_scaling: bool = False
    ) -> None:
        self.name = (
            f"{model.__name__.replace('_', ' ')}, {mode or 'float32'}{' + loss scaling' * loss_scaling}"
        )
        self.step_seconds: list[float] = []
        self.ops_lowered = 0
        self.loss_scaling = loss_scaling
        with tf.Graph().as_default():
            self.images, self.labels = (
                tf.placeholder(tf.float32, [None, 784]),
                tf.placeholder(tf.int32, [None]),
            )
            self.scores, self.loss, optimizer = model(self.images, self.labels)
            self.train_op, self.optimizer = minimize(self.loss, optimizer, loss_scaling)
            self.session = session_for(mode)
            self.session.run(tf.global_variables_initializer())

    def step(self, images: np.ndarray, labels: np.ndarray) -> float:
        earlier = castwise.plans()[-1:]
        start = time.perf_counter()
        loss, _ = self.session.run([self.loss, self.train_op], {self.images: images, self.labels: labels})
        self.step_seconds.append(time.perf_counter() - start)
        if len(self.step_seconds) == 1 and castwise.plans()[-1:] != earlier:
            self.ops_lowered = len(castwise.plans()[-1].lowered)
        return loss

    def row(self, data: idx_data.Data) -> list[str]:
        scores = self.session.run(self.scores, {self.images: data.test_images / np.float32(255)})
        accuracy = np.mean(scores.argmax(axis=1) == data.test_labels)
        scaling = ["-", "-"]
        if self.loss_scaling:
            state = self.session.run([self.optimizer.skipped_steps, self.optimizer.loss_scale])
            scaling = [f"{number:.0f}" for number in state]
        milliseconds = 1e3 * statistics.median(self.step_seconds)
        return [self.name, f"{accuracy:.4f}", f"{milliseconds:.2f}", str(self.ops_lowered), *scaling]


def train(runs: list[Run], data: idx_data.Data, batch_size: int, epochs: int) -> None:
    """The runs take turns on each batch, so that they meet the same data and the same machine load."""
    random = np.random.RandomState(0)
    count = len(data.train_labels)
    print(f"\nTraining on {count} images: {'; '.join(run.name for run in runs)}", flush=True)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in np.array_split(random.permutation(count), max(count // batch_size, 1)):
            images, labels = data.train_images[batch] / np.float32(255), data.train_labels[batch]
            losses.append([run.step(images, labels) for run in runs])
        means = "  ".join(f"{loss:.4f}" for loss in np.mean(losses, axis=0))
        print(f"epoch {epoch:2} of {epochs}, loss {means}", flush=True)


def main(_: object) -> None:
    try:
        data = idx_data.load(flags.FLAGS.data)
    except idx_data.DataError as error:
        sys.exit(f"error: {error}")
    tf.logging.set_verbosity(tf.logging.ERROR)

    mixed = "allow_mix_precision"
    small = [Run(softmax_regression), Run(softmax_regression, mixed), Run(softmax_regression, mixed, True)]
    train(small, data, batch_size=100, epochs=flags.FLAGS.epochs)
    wide = [Run(wide_network), Run(wide_network, "auto")]
    train(wide, data, batch_size=500, epochs=min(flags.FLAGS.epochs, max(60000 // len(data.train_labels), 1)))

    table = [["", "accuracy", "ms a step", "ops lowered", "skipped steps", "final scale"]]
    table += [run.row(data) for run in small + wide]
    print()
    for name, *cells in table:
        print(
            name.ljust(56) + "".join(cell.rjust(len(title) + 2) for cell, title in zip(cells, table[0][1:]))
        )
    plain, auto = (statistics.median(run.step_seconds) for run in wide)
    print(f"\nOn the wide network, auto ran at {plain / auto:.2f} times the speed of float32.")
    if not wide[1].ops_lowered:
        print("It stayed in float32, for the reason logged above; see also `castwise doctor`.")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "a folder with MNIST or Fashion-MNIST IDX files; by default, a subset")
    flags.DEFINE_integer("epochs", 10, "at most; the wide network stops near 120 steps", lower_bound=1)
    app.run(main)
