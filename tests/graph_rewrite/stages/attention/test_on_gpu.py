"""Attention planned for a GPU. Without one, stock ops stand in for cuDNN to check the ops around it."""

import json
import signal
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import castwise
from castwise.base.tf import gpus
from castwise.entry import cudnn_proof
from castwise.graph_rewrite.stages.attention import cudnn_call as cudnn
from castwise.measure import cudnn_trial
from support import attention, since
from support.attention import assert_near
from support.probes import MODE

pytestmark = since(15, "XLA's call of cuDNN")
PLAIN = attention.FORMS["plain"][0]


def planned(form, mode=MODE, jit_compile=True, target="gpu-9.0", **options):
    return castwise.function(attention.step(form), mode, jit_compile, target=target, **options)


def tensors(data):
    return [tf.constant(array) for array in data]


def calls(concrete):
    return [node for node in concrete.function_def.node_def if node.op == "XlaCustomCallV2"]


def config_of(call):
    return json.loads(call.attr["backend_config"].s)["cudnn_fmha_backend_config"]


def exact(form, data):
    with gpus.without_tf32():
        return attention.step(form)(*data)


def use_a_stand_in_without_a_gpu(monkeypatch):
    if not gpus.visible():
        monkeypatch.setattr(cudnn.gen_xla_ops, "xla_custom_call_v2", stand_in)


def stand_in(inputs, call_target_name, backend_config, result_dtypes, result_shapes, **_):
    """What the calls compute. The backward one takes its probabilities from the given statistics."""
    config = json.loads(backend_config)["cudnn_fmha_backend_config"]
    q, k, v, *rest = (tf.cast(each, tf.float32) for each in inputs)
    is_backward = call_target_name.endswith("Backward")
    logits = attention.scores(q, k) * config["fmha_scale"]
    assert logits.shape == config["intermediate_tensor_shape"]["dimensions"]
    assert len(rest) == 3 * is_backward + ("Bias" in call_target_name)
    if "Bias" in call_target_name:
        logits += rest[2 if is_backward else 0]
    if config["mask_type"] == "CAUSAL":
        logits = tf.where(np.tri(*logits.shape[2:], dtype=bool), logits, -np.inf)
    if is_backward:
        weights, dy = tf.exp(logits - rest[0][..., None]), rest[1]
        ds = (
            weights
            * (attention.scores(dy, v) - tf.reduce_sum(dy * rest[-1], -1, True))
            * config["fmha_scale"]
        )
        results = [ds @ k, tf.matmul(ds, q, True), tf.matmul(weights, dy, True)]
    else:
        results = [tf.nn.softmax(logits) @ v, tf.reduce_logsumexp(logits, -1)]
    assert [each.shape for each in results] == list(result_shapes[:-1])
    return [*map(tf.cast, results, result_dtypes), None]


@pytest.mark.slow
@pytest.mark.parametrize("name", attention.FORMS)
def test_each_form_gets_its_call_and_keeps_its_numbers(name, monkeypatch):
    (form, mask), data = attention.FORMS[name], tensors(attention.given())
    found = calls(planned(form).get_concrete_function(*data))
    if mask is None:
        assert not found and "for each head" in str(castwise.plans()[-1])
        return
    target = "__cudnn$fmha" + "ScaleBias" * (mask == "bias") + "Softmax"
    assert [call.attr["call_target_name"].s.decode() for call in found] == [target, target + "Backward"], (
        castwise.plans()[-1].notes
    )
    assert {config_of(call)["mask_type"] for call in found} == {"CAUSAL" if mask == "causal" else "NO_MASK"}
    use_a_stand_in_without_a_gpu(monkeypatch)
    assert_near(planned(form)(*data), exact(form, data))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["selected", "infinite, and zeroed again"])
def test_a_nan_in_a_masked_key_stays_out(name, monkeypatch):
    form, data = attention.FORMS[name][0], tensors(attention.with_a_masked_nan(attention.given()))
    use_a_stand_in_without_a_gpu(monkeypatch)
    attention.assert_near_where_finite(planned(form)(*data), exact(form, data))
    assert any(edit.kind == "attention" for edit in castwise.plans()[-1].edits)


def test_the_configuration_is_the_one_that_has_run_on_a_gpu():
    def dot(left, right):
        batch = {"lhs_batch_dimensions": [0, 1], "rhs_batch_dimensions": [0, 1]}
        return {"lhs_contracting_dimensions": [left], "rhs_contracting_dimensions": [right], **batch}

    data = tensors(attention.given())
    step = planned(attention.FORMS["causal, added"][0])
    forward, backward = calls(step.get_concrete_function(*data))
    common = {
        "fmha_scale": 0.25,
        "mask_type": "CAUSAL",
        "is_flash_attention": True,
        "max_seg_per_batch": 1,
        "algorithm": {"algo_id": 0, "math_type": "TENSOR_OP_MATH", "is_cudnn_frontend": True},
        "intermediate_tensor_shape": {
            "element_type": "BF16",
            "dimensions": [3, 2, 20, 20],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
    }
    for call, dots in (
        (forward, {"1": (3, 3), "2": (3, 2)}),
        (
            backward,
            {"1_grad_gemm1": (2, 2), "1_grad_gemm2": (3, 2), "2_grad_gemm1": (2, 2), "2_grad_gemm2": (3, 3)},
        ),
    ):
        assert config_of(call) == {
            **common,
            **{f"bmm{n}_dot_dimension_numbers": dot(*d) for n, d in dots.items()},
        }
    results = [f"{forward.name}:results:{index}" for index in (1, 0)]
    assert backward.input[:3] == forward.input and backward.input[3::2] == results
    hlo = step.experimental_get_compiler_ir(*data)("hlo")
    assert "(bf16[3,2,20,16]{3,2,1,0}, f32[3,2,20]{2,1,0}, u8[0]{0}) custom-call(" in hlo
    assert hlo.count("__cudnn$fmha") == 2 and "[3,2,20,20]" not in hlo


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({}, {"jit_compile": False}, "needs jit_compile=True"),
        ({}, {"target": "gpu-7.5"}, "compute capability 8.0"),
        ({"width": 12}, {}, "a multiple of 8"),
        ({"keys": 21}, {}, "even lengths"),
        ({"queries": 1, "keys": 1}, {}, "more than one key"),
        (
            {},
            {"input_signature": [tf.TensorSpec([None, 2, 20, 16])] * 4 + [tf.TensorSpec([20], "bool")]},
            "every size",
        ),
    ],
)
def test_what_does_not_fit_is_left_alone(sizes, options, reason):
    step = planned(attention.FORMS["added"][0], "allow_mix_precision", **options)
    arguments = [] if "input_signature" in options else tensors(attention.given(**sizes))
    assert not calls(step.get_concrete_function(*arguments))
    assert reason in str(castwise.plans()[-1])


@pytest.mark.slow
def test_no_export_holds_the_call_and_it_gives_way_without_a_gpu(tmp_path, caplog):
    data, module = tensors(attention.given()), tf.Module()
    module.step = planned(PLAIN)
    concrete = module.step.get_concrete_function(*data)
    assert calls(concrete)
    tf.saved_model.save(module, str(tmp_path), signatures=concrete)
    assert b"cudnn" not in (tmp_path / "saved_model.pb").read_bytes()
    outer = castwise.function(lambda *given: concrete(*given), MODE, True, target="gpu-9.0")
    frozen = convert_variables_to_constants_v2(outer.get_concrete_function(*data))
    assert b"cudnn" not in frozen.graph.as_graph_def().SerializeToString()
    nested = tf.function(lambda *given: inner(*given))
    inner = planned(PLAIN)
    for step in (tf.saved_model.load(str(tmp_path)).step, frozen, outer, module.step, nested):
        assert_near(step(*data), attention.step(PLAIN)(*data))
    assert caplog.text.count("is called without one") == 1


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """The program sees the second and the third of CUDA's."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,98,99")
    devices = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in (1, 2)]
    monkeypatch.setattr(gpus, "visible", lambda: devices)
    monkeypatch.setattr(gpus, "capabilities", lambda: [(9, 0)] * 2)
    monkeypatch.setattr(cudnn_proof.cache, "_directories", lambda: [tmp_path])
    cudnn_proof.fault.cache_clear()
    yield
    cudnn_proof.fault.cache_clear()


@pytest.mark.parametrize(
    ("status", "printed", "logged", "is_verdict"),
    [
        (1, "float32 ran\nits results differ", "", True),
        (-signal.SIGSEGV, "float32 ran", "", True),
        (1, "float32 ran\nResourceExhaustedError: no", "", False),
        (1, "float32 ran\nInternalError: no", "CUDNN_STATUS_ALLOC_FAILED", False),
        (-signal.SIGKILL, "float32 ran", "", False),
    ],
)
def test_a_failed_trial_is_kept_only_if_it_is_a_verdict(
    status, printed, logged, is_verdict, two_gpus, monkeypatch
):
    shown = []

    def run(command, env, **_):
        shown.append(env["CUDA_VISIBLE_DEVICES"])
        return subprocess.CompletedProcess(command, status, printed, logged)

    monkeypatch.setattr(cudnn_proof.subprocess, "run", run)
    for _ in range(2):
        assert not calls(planned(PLAIN).get_concrete_function(*tensors(attention.given())))
        cudnn_proof.fault.cache_clear()
    assert shown == ["98"] * (1 if is_verdict else 2)
    assert "failed its check" in str(castwise.plans()[-1])


@pytest.mark.slow
def test_a_trial_whose_process_gets_no_gpu_is_no_verdict(two_gpus, tmp_path):
    assert "could not be tried: its process got no GPU" in cudnn_proof.fault("bfloat16", "none")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_trial_passes_a_call_that_is_right_and_fails_one_that_is_not(two_gpus, monkeypatch, capsys):
    monkeypatch.setattr(cudnn_proof, "is_trial", False)
    monkeypatch.setattr(cudnn.gen_xla_ops, "xla_custom_call_v2", stand_in)
    cudnn_trial.trial("float16", "bias")
    swapped = lambda inputs, **rest: stand_in([inputs[1], inputs[0], *inputs[2:]], **rest)  # noqa: E731
    monkeypatch.setattr(cudnn.gen_xla_ops, "xla_custom_call_v2", swapped)
    with pytest.raises(SystemExit):
        cudnn_trial.trial("bfloat16", "causal")
    assert "differ from float32" in capsys.readouterr().out
