"""What a 1.x script does on two ranks. It prints its findings as one line of JSON."""

# ruff: noqa: F403, F405, I001
from npu_bridge.npu_init import *

import json
import sys
import time

import numpy as np
import tensorflow as tf

rank, found = get_rank_id(), {}
config = npu_config_proto()
config.graph_options.rewrite_options.custom_optimizers[0].parameter_map[
    "precision_mode"
].s = b"allow_mix_precision"


def sgd():
    return tf.train.GradientDescentOptimizer(1.0)


def halving():
    return ExponentialUpdateLossScaleManager(1024, 100, 1, decr_ratio=0.5)


with tf.Graph().as_default(), tf.Session(config=config) as sess:
    own, variable = tf.constant([1.0, 2.0]) + 2 * rank, tf.Variable(rank + 5)
    sess.run(variable.initializer)
    sess.run(hccl_ops.broadcast([variable], 1))
    total = hccl_ops.allreduce(own, "sum")
    results = [variable, total, tf.gradients(total * own, own)[0], hccl_ops.allreduce(own, "max")]
    results += [hccl_ops.allgather(own, 2), hccl_ops.reduce_scatter(own, "sum", 2), npu_allreduce(own)]
    found["collectives"] = [each.tolist() for each in sess.run(results)]

for name, wrap in {
    "inside": lambda: NPULossScaleOptimizer(NPUDistributedOptimizer(sgd()), halving(), is_distributed=True),
    "outside": lambda: NPUDistributedOptimizer(NPULossScaleOptimizer(sgd(), halving(), is_distributed=True)),
    "unaveraged": lambda: NPULossScaleOptimizer(sgd(), halving(), is_distributed=True),
}.items():
    with tf.Graph().as_default():
        x, rows = tf.placeholder(tf.float32, [1, 1]), tf.placeholder(tf.int32, [None])
        weight, table = tf.Variable([[10.0 + rank]]), tf.Variable(tf.zeros([3]))
        train = wrap().minimize(tf.reduce_sum(tf.matmul(x, weight)) + tf.reduce_sum(tf.gather(table, rows)))
        with tf.train.MonitoredTrainingSession(config=config, hooks=npu_hooks_append()) as sess:
            # In the second step only rank 1 overflows float16.
            steps = [(1, [0]), (1, [1]), (1, [0, 1, 1])] if rank == 0 else [(3, [1, 2]), (100, [1]), (3, [])]
            finite = [
                bool(sess.run([train, "overflow_status_reduce_all:0"], {x: [[value]], rows: ids})[1])
                for value, ids in steps
            ]
            found[name] = [finite, *(each.tolist() for each in sess.run([weight, table, "loss_scale:0"]))]

with tf.Graph().as_default():
    set_keras_session_npu_config()
    start = tf.keras.initializers.Constant(10.0 + rank)
    model = tf.keras.Sequential(
        [tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=start, input_shape=(1,))]
    )
    optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
    optimizer = NPULossScaleOptimizer(npu_distributed_optimizer_wrapper(optimizers.SGD(1.0)), halving(), True)
    model.compile(optimizer, lambda _, predicted: predicted)
    data = np.float32([[3], [np.inf], [3]] if rank else [[1], [1], [1]])
    model.fit(data, data * 0, batch_size=1, shuffle=False, verbose=0, callbacks=npu_callbacks_append())
    found["keras"] = model.get_weights()[0].item()

if hasattr(tf, "estimator"):

    def model_fn(features, mode):
        loss = features * tf.get_variable("weight", initializer=10.0 + rank)
        train = npu_tf_optimizer(sgd()).minimize(loss, tf.train.get_global_step())
        return NPUEstimatorSpec(mode, loss=loss, train_op=train)

    estimator = NPUEstimator(
        model_fn, config=NPURunConfig(2, model_dir=sys.argv[1], save_checkpoints_steps=2)
    )
    # The root comes late, and must not find the other's first values in their folder.
    time.sleep(0 if rank else 2)
    estimator.train(lambda: tf.data.Dataset.from_tensors(1.0 + 2 * rank).repeat(), max_steps=4)
    found["estimator"] = float(estimator.get_variable_value("weight"))

print(json.dumps(found))
