"""Softmax regression, written for Ascend's TensorFlow 1.15 adapter. It runs as it is on 1.15 and 2.x:

castwise run [--ranks N] examples/npu_softmax_regression.py [--data DIR]
"""

# ruff: noqa: F403, F405, I001
from npu_bridge.npu_init import *

import sys
import time

import idx_data
import numpy as np
import tensorflow as tf
from absl import app, flags


def npu_config() -> tf.ConfigProto:
    config = tf.ConfigProto()
    custom_op = config.graph_options.rewrite_options.custom_optimizers.add()
    custom_op.name = "NpuOptimizer"
    custom_op.parameter_map["use_off_line"].b = True
    custom_op.parameter_map["precision_mode"].s = tf.compat.as_bytes("allow_mix_precision")
    config.graph_options.rewrite_options.remapping = RewriterConfig.OFF
    return config


def train(data: idx_data.Data, steps: int, batch_size: int, initial_scale: float, save: str) -> None:
    images = tf.placeholder(tf.float32, [None, 784])
    labels = tf.placeholder(tf.int64, [None])
    weights = tf.Variable(tf.zeros([784, 10]))
    biases = tf.Variable(tf.zeros([10]))
    logits = tf.matmul(images, weights) + biases
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))

    # The default first scale overflows float16, so the first steps are skipped while it comes down.
    manager = ExponentialUpdateLossScaleManager(
        init_loss_scale=initial_scale, incr_every_n_steps=1000, decr_every_n_nan_or_inf=2, decr_ratio=0.5
    )
    averaging = NPUDistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
    optimizer = NPULossScaleOptimizer(averaging, manager, is_distributed=True)
    train_op = optimizer.minimize(loss)

    random = np.random.RandomState(0)
    with tf.Session(config=npu_config()) as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(hccl_ops.broadcast([weights, biases], 0))
        skipped, start = 0, time.perf_counter()
        for step in range(1, steps + 1):
            rows = random.randint(len(data.train_images), size=batch_size * get_rank_size())
            rows = rows[get_rank_id() :: get_rank_size()]
            _, value, finite = sess.run(
                [train_op, loss, "overflow_status_reduce_all:0"],
                {images: data.train_images[rows] / 255, labels: data.train_labels[rows]},
            )
            skipped += not finite
            if step % 200 == 0 or step == steps:
                scale = sess.run("loss_scale:0")
                print(f"step {step}: loss {value:.3f}, loss scale {scale:.0f}, {skipped} steps skipped")
        print(f"{1000 * (time.perf_counter() - start) / steps:.2f} ms a step")
        if save:
            np.save(f"{save}{get_rank_id()}.npy", sess.run(weights))
        score = sess.run(accuracy, {images: data.test_images / 255, labels: data.test_labels})
    print(f"test accuracy {score:.3f}")


def main(_: object) -> None:
    settings = (flags.FLAGS[name].value for name in ("steps", "batch-size", "initial-scale", "save"))
    try:
        train(idx_data.load(flags.FLAGS.data), *settings)
    except idx_data.DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "a folder with MNIST or Fashion-MNIST IDX files; by default, a subset")
    flags.DEFINE_integer("steps", 1000, "how many to train for", lower_bound=1)
    flags.DEFINE_integer("batch-size", 100, "of each rank", lower_bound=1)
    flags.DEFINE_float("initial-scale", 2**32, "the first loss scale")
    flags.DEFINE_string("save", "", "write each rank's weights to <save><rank>.npy")
    app.run(main)
