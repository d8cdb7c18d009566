"""What each release of TensorFlow can tell of its GPUs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, Iterator

import tensorflow as tf

from castwise.base import cuda_driver
from castwise.base.tf import patches

_config = tf.config.experimental


def visible() -> list[Any]:
    """The GPUs that TensorFlow may use. Asking does not initialise them."""
    return list(_config.get_visible_devices("GPU"))


def answer_to(number: int) -> None:
    """Where a process is shown only one GPU, lets that be found at this index of the physical ones too."""
    patches.install(patches.PHYSICAL_DEVICES, _indexed_by, number)


def _indexed_by(list_devices: Callable[..., Any], number: int) -> Callable[..., Any]:
    class OwnGpu(list):
        def __getitem__(self, index: Any) -> Any:
            return super().__getitem__(0 if index == number else index)

    def listed(*args: Any, **kwargs: Any) -> Any:
        found = list_devices(*args, **kwargs)
        return OwnGpu(found) if [device.device_type for device in found] == ["GPU"] else found

    return listed


def capabilities() -> list[tuple[int, int]]:
    """The compute capabilities of the visible GPUs, as far as they are known."""
    if hasattr(_config, "get_device_details"):
        found = [_config.get_device_details(gpu).get("compute_capability") for gpu in visible()]
    else:
        # 1.15 tells only by opening the GPUs, which would fix their memory settings before the user's.
        found = list(map(cuda_driver.capability, _ordinals()))
    return list(filter(None, found))


def least_memory() -> int | None:
    """The bytes of the smallest visible GPU."""
    return min(filter(None, map(cuda_driver.memory, _ordinals())), default=None)


def cuda_name(index: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES that shows another process only this one of the visible GPUs."""
    ordinal, listed = _ordinals()[index], os.environ.get("CUDA_VISIBLE_DEVICES")
    # The variable may have been changed since CUDA read it.
    return str(ordinal) if listed is None else "".join(listed.split(",")[ordinal : ordinal + 1])


def _ordinals() -> list[int]:
    return [int(gpu.name.rpartition(":")[2]) for gpu in visible()]


def allow_tf32() -> bool:
    """Whether float32 matrix ops may round their inputs to TF32, on the GPUs that have it."""
    return bool(getattr(_config, "tensor_float_32_execution_enabled", bool)())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Temporarily turns TF32 off, for every thread."""
    with contextlib.ExitStack() as stack:
        if allow_tf32():
            _config.enable_tensor_float_32_execution(False)
            stack.callback(_config.enable_tensor_float_32_execution, True)
        yield
