"""Two processes train one model in mixed precision, and resume from their checkpoint if they are killed.

    python examples/two_workers.py --checkpoints /tmp/two_workers

Stop it at any point and run the same command again. It needs TensorFlow 2.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

from absl import app, flags

WORKERS, BATCH, FEATURES = 2, 32, 16


def launch() -> int:
    """Starts the workers on this machine. On a cluster, the scheduler does this and sets TF_CONFIG."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(WORKERS)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]}
    workers = []
    for index in range(WORKERS):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        workers.append(subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "TF_CONFIG": config}))
    try:
        while True:
            codes = [worker.poll() for worker in workers]
            if any(codes):
                print("A worker has died. Run the same command again to resume.", file=sys.stderr)
                return 1
            if None not in codes:
                return 0
            time.sleep(0.05)
    finally:
        # A worker would wait for its dead peer for ever.
        for worker in workers:
            worker.kill()
            worker.wait()


def work() -> None:
    import numpy as np
    import tensorflow as tf

    import castwise

    castwise.enable("allow_mix_precision")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    # Keras 3 draws its seeds from Python's generator, and Keras 2 from TensorFlow's.
    random.seed(0)
    tf.random.set_seed(0)
    with strategy.scope():
        layers = tf.keras.layers
        model = tf.keras.Sequential([tf.keras.Input((FEATURES,)), layers.Dense(64, "relu"), layers.Dense(1)])
        manager = castwise.ExponentialUpdateLossScaleManager(2**10, 20, 1, decr_ratio=0.5)
        optimizer = castwise.LossScaleOptimizer(tf.keras.optimizers.Adam(0.01), manager)
        optimizer.build(model.trainable_variables)
        batches = tf.Variable(0, dtype=tf.int64)

    def replica_step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - y)) / (BATCH * WORKERS)
            scaled = optimizer.scale_loss(loss)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(scaled, variables), variables))
        return loss

    @tf.function
    def train_step(x: Any, y: Any) -> Any:
        batches.assign_add(1)
        return strategy.reduce("sum", strategy.run(replica_step, (x, y)), axis=None)

    def report(event: str) -> None:
        checksum = sum(float(np.abs(weight).sum()) for weight in model.get_weights())
        sys.stdout.write(
            f"worker {index} (pid {os.getpid()}) {event} batch={batches.numpy()} "
            f"scale={float(optimizer.loss_scale):g} skipped={int(optimizer.skipped_steps)} "
            f"weights={checksum!r}\n"
        )
        sys.stdout.flush()

    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, batches=batches)
    checkpoint.restore(tf.train.latest_checkpoint(flags.FLAGS.checkpoints))
    report("starts:")
    with tempfile.TemporaryDirectory() as scratch:
        # Every worker must take part in saving, but only the chief's files are kept.
        saver = tf.train.CheckpointManager(checkpoint, scratch if index else flags.FLAGS.checkpoints, 2)
        for batch in range(batches.numpy(), flags.FLAGS.batches):
            x = np.random.RandomState([batch, index]).randn(BATCH, FEATURES).astype("float32")
            y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
            if index == 1 and batch % 25 == 7:
                # The gradient is then too large for float16, on one worker only. Both skip the update.
                y *= 1e6
            loss = train_step(x, y)
            if (batch + 1) % flags.FLAGS["save-every"].value == 0:
                saver.save()
                report(f"saved: loss={float(loss):.4f}")
    report("ends:")


def main(_: object) -> None:
    if "TF_CONFIG" in os.environ:
        work()
    else:
        sys.exit(launch())


if __name__ == "__main__":
    flags.DEFINE_string("checkpoints", None, "the folder to save in and resume from")
    flags.mark_flag_as_required("checkpoints")
    flags.DEFINE_integer("batches", 1000, "how many batches to train on in all")
    flags.DEFINE_integer("save-every", 50, "batches between checkpoints")
    app.run(main)
