import numpy as np
import pytest
import tensorflow as tf

from castwise import npu
from support import v1

HAS_ESTIMATOR = hasattr(v1, "estimator")
needs_estimator = pytest.mark.skipif(not HAS_ESTIMATOR, reason="TensorFlow 2.16 removed Estimator")

# Only float32 can tell it from 1.
ALMOST_ONE = np.float32(1 + 2**-12)


def input_fn():
    return tf.data.Dataset.from_tensors(np.full((1, 1), ALMOST_ONE)).repeat()


def model_fn(features, mode, params):
    weight = v1.get_variable("weight", initializer=[[1.0]])
    product = tf.matmul(features, weight)
    if mode == "infer":
        return npu.NPUEstimatorSpec(mode, product)
    loss = tf.reduce_sum(tf.square(product - 3))
    manager = npu.ExponentialUpdateLossScaleManager(2**16, 1000, 1, decr_ratio=0.5)
    optimizer = npu.NPULossScaleOptimizer(v1.train.GradientDescentOptimizer(0.25), manager)
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    host_call = (lambda value: v1.py_func(params["on_loss"], [value], []), {"value": loss})
    return npu.NPUEstimatorSpec(mode=mode, loss=loss, train_op=train_op, host_call=host_call)


def first_product(estimator):
    return next(estimator.predict(input_fn))[0]


@needs_estimator
def test_an_estimator_trains_in_float16(tmp_path, caplog):
    config = npu.NPURunConfig(
        model_dir=str(tmp_path),
        precision_mode="allow_mix_precision",
        iterations_per_loop=4,
        enable_data_pre_proc=True,
        dump_config=npu.DumpConfig(enable_dump=False),
        session_config=v1.ConfigProto(allow_soft_placement=True),
    )
    assert "other hardware: dump_config, enable_data_pre_proc" in caplog.text
    losses, seen = [], []

    class Watching(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            seen.append(run_context.session.run(v1.train.get_global_step()))

    params = {"on_loss": lambda loss: losses.append(loss)}
    estimator = npu.NPUEstimator(model_fn=model_fn, config=config, params=params)
    assert first_product(estimator) == 1
    estimator.train(input_fn, max_steps=12, hooks=npu.npu_hooks_append([Watching()]))
    # A run is four steps, of which three in the first are skipped.
    assert estimator.get_variable_value("global_step") == 13 and seen == [1, 5, 9, 13]
    # The first gradient is 4, so float16 holds it from a scale of 2**13 down.
    assert estimator.get_variable_value("loss_scale") == 2**13
    assert len(losses) == 13 + 3
    assert estimator.evaluate(input_fn, steps=1)["loss"] < 1e-4


@needs_estimator
def test_the_run_config_takes_rule_files_and_no_mode_means_float32(tmp_path):
    rules = tmp_path / "ops_info.json"
    rules.write_text('{"black-list": {"to-add": ["MatMulV2"]}}')
    for options in ({}, {"precision_mode": "allow_mix_precision", "modify_mixlist": str(rules)}):
        assert (
            first_product(npu.NPUEstimator(model_fn, str(tmp_path), npu.NPURunConfig(**options)))
            == ALMOST_ONE
        )


@needs_estimator
def test_a_stock_estimator_keeps_its_hand_written_entry(tmp_path):
    proto = npu.npu_config_proto()
    (entry,) = proto.graph_options.rewrite_options.custom_optimizers
    entry.parameter_map["precision_mode"].s = b"allow_mix_precision"
    config = npu.npu_run_config_init(run_config=v1.estimator.RunConfig(session_config=proto))
    assert first_product(v1.estimator.Estimator(model_fn, str(tmp_path), config)) == 1


@needs_estimator
def test_mistakes_are_raised_where_they_are_made():
    with pytest.raises(ValueError, match="unknown precision_mode"):
        npu.NPURunConfig(precision_mode="allow_mixed_precision")
    with pytest.raises(TypeError, match="did you mean 'precision_mode'"):
        npu.NPURunConfig(percision_mode="allow_mix_precision")
    with pytest.raises(ValueError, match="must be an NPURunConfig"):
        npu.NPUEstimator(model_fn, config=v1.estimator.RunConfig())


@pytest.mark.skipif(HAS_ESTIMATOR, reason="this TensorFlow has Estimator")
def test_without_estimator_the_error_names_the_versions_that_have_it():
    with pytest.raises(NotImplementedError, match=r"has no Estimator; use 1\.15 or 2\.15"):
        npu.NPURunConfig(precision_mode="allow_mix_precision")
