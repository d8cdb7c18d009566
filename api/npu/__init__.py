"""The names of Ascend's TensorFlow adapter, for CPUs and GPUs.

from castwise.npu import *               # in place of: from npu_bridge.npu_init import *
from castwise.npu import npu_device      # in place of: import npu_device
"""

from typing import Any as _Any

from castwise.npu import modules as _modules

_npu_init = _modules.module(_modules.NPU_INIT)

__all__ = list(_npu_init.__all__)
globals().update({name: getattr(_npu_init, name) for name in __all__})
npu_device = _modules.module("npu_device")


def __getattr__(name: str) -> _Any:
    raise AttributeError(_modules.not_supplied(_modules.NPU_INIT, name))
