"""`fit` in TensorFlow 1.15's eager mode, which trains by other code. test_processes.py runs this."""

import numpy as np
import pytest

from castwise.scale import FusedSGD, LossScaleLogger


@pytest.mark.parametrize(
    "fused, options",
    [
        (False, {}),
        (True, {}),
        (False, {"run_eagerly": True}),
        (False, {"experimental_run_tf_function": False}),
    ],
)
def test_fit_scales_and_skips(family, fused, options):
    x, y = family.batch(1, size=24)
    plain = family.model(family.optimizers.SGD(0.5, momentum=0.5))
    plain.fit(x[8:], y[8:], batch_size=8, shuffle=False, verbose=0)
    y[0] = np.nan
    inner = (FusedSGD if fused else family.optimizers.SGD)(0.5, momentum=0.5)
    model = family.model(family.wrap(inner), **options)
    history = model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=[LossScaleLogger()])
    for ours, theirs in zip(model.get_weights(), plain.get_weights()):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert history.history["loss_scale"] == [512]
