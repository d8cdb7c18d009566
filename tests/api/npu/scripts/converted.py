"""What the converter makes of a 2.x script, on two ranks. It prints its findings as one line of JSON."""

# ruff: noqa: E402, I001
import npu_device as npu

npu.global_options().precision_mode = "allow_mix_precision"
device = npu.open().as_default()
from npu_device.distribute.hccl import npu_callbacks_append
from npu_device.distribute.npu_callbacks import broadcast_keras_model, npu_broadcast_scope_wrapper
from npu_device.train.optimizer.npu_loss_scale_optimizer import NpuExperimentalLossScaleOptimizer

import json

import keras
import numpy as np
import tensorflow as tf

rank, found = (
    device.worker_id,
    {"keras": [keras.layers.Dense is tf.keras.layers.Dense, hasattr(keras, "ops")]},
)
distributed = npu.distribute.npu_distributed_keras_optimizer_wrapper


def dense():
    return keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(10.0 + rank))


class Late(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = dense()

    def call(self, x):
        return self.dense(x)


def weight_after_fit(model, **options):
    # In the second step only rank 1's gradient is not finite.
    data = np.float32([[3], [np.inf], [3]] if rank else [[1], [1], [1]])
    model.fit(data, data, batch_size=1, shuffle=False, verbose=0, **options)
    return model.get_weights()[0].item()


def compiled(model, wrap):
    model.compile(wrap(distributed(tf.keras.optimizers.SGD(1.0))), lambda _, predicted: predicted)
    return model


def ours(inner):
    return npu.train.optimizer.NpuLossScaleOptimizer(inner, initial_scale=1024)


def built():
    return keras.Sequential([keras.Input((1,)), dense()])


found["callback"] = weight_after_fit(compiled(built(), ours), callbacks=npu_callbacks_append())
found["late"] = weight_after_fit(compiled(broadcast_keras_model(Late()), ours))
own = tf.keras.mixed_precision.LossScaleOptimizer
found["own"] = weight_after_fit(
    compiled(broadcast_keras_model(built()), lambda inner: own(inner, initial_scale=1024))
)
with npu_broadcast_scope_wrapper(tf.distribute.MirroredStrategy()).scope():
    model = compiled(built(), lambda inner: NpuExperimentalLossScaleOptimizer(inner, 1024))
found["scope"] = weight_after_fit(model)

table, optimizer = tf.Variable(tf.zeros([3]) + rank), distributed("sgd")
optimizer.learning_rate = 1.0
npu.distribute.broadcast(table)


def step(rows):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, rows))
    optimizer.apply_gradients([(tape.gradient(loss, table), table)])


traced = tf.function(step, input_signature=[tf.TensorSpec([None], tf.int32)])
for run, rows in zip((step, traced, traced), ([1, 2], [2], [0, 1, 1, 2]) if rank else ([0], [0, 0], [1])):
    run(tf.constant(rows))
found["sparse"] = table.numpy().tolist()

# Only rank 0 traces it twice.
mean = tf.function(lambda value, unused: npu.distribute.all_reduce([value, None])[0])
found["mean"] = [float(mean(tf.constant(1.0 + rank), step * (1 - rank))) for step in range(2)]
shard, size = npu.distribute.shard_and_rebatch_dataset(tf.data.Dataset.range(4), 8)
found["shard"] = [[int(each) for each in shard], size]
print(json.dumps(found))
