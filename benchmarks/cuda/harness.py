"""Checks the CUDA kernels against PyTorch, then times them. Needs nvcc, PyTorch and a GPU; not TensorFlow.

python benchmarks/cuda/harness.py

With `--device cpu`, the kernels' code runs on the host one thread at a time. That checks the results and
this script, and says nothing about speed.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Sequence

import binding
import torch
from binding import Kind

BLOCK = 8192
# Chunk edges, ragged tails, more tensors than one launch holds, and empty tensors first and last.
SIZES = (0, 3 * BLOCK + 5, BLOCK, BLOCK + 1, 2 * BLOCK - 1, *range(1, 200), 0)
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
LR, DECAY, INV_SCALE, MOMENTUM, RATE_1, RATE_2, EPSILON = 0.1, 0.01, 0.25, 0.9, 0.1, 0.001, 1e-7
UPDATES = {  # The number of slots, and the scalars.
    Kind.ADAM: (2, (INV_SCALE, DECAY, LR, RATE_1, RATE_2, EPSILON)),
    Kind.SGD: (0, (INV_SCALE, DECAY, LR)),
    Kind.MOMENTUM: (1, (INV_SCALE, DECAY, LR, MOMENTUM)),
    Kind.NESTEROV: (1, (INV_SCALE, DECAY, LR, MOMENTUM)),
}

Tensors = Sequence[torch.Tensor]


class Call:
    """A job on PyTorch's tensors and its current stream. Each of `columns` gives one array of every item."""

    def __init__(
        self, kernels: binding.Kernels, kind: Kind, columns: Sequence[Tensors], scalars: Sequence[float]
    ) -> None:
        self._columns = columns
        self._scalars = torch.tensor(scalars, dtype=torch.float32)
        self.finite = torch.tensor(True)
        items = [
            binding.item([t.data_ptr() for t in row], row[0].numel(), str(row[0].dtype).split(".")[1])
            for row in zip(*columns)
        ]
        stream = torch.cuda.current_stream().cuda_stream if self.finite.is_cuda else 0
        self._queue = kernels.prepare(kind, items, self._scalars.data_ptr(), self.finite.data_ptr(), stream)

    def queue(self) -> None:
        # A method, so that whoever holds it also keeps the tensors alive.
        self._queue()

    def run(self) -> bool:
        self.queue()
        return bool(self.finite)


def sample(offset: int, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> list[torch.Tensor]:
    """Values from 0.5 to 1.5, in slices that start `offset` elements past an aligned address."""
    return [(torch.rand(n + offset) + 0.5).to(dtypes[i % len(dtypes)])[offset:] for i, n in enumerate(SIZES)]


def check_finite(kernels: binding.Kernels, offset: int) -> None:
    for first in range(len(DTYPES)):
        tensors = sample(offset, DTYPES[first:] + DTYPES[:first])
        outputs = [torch.empty_like(tensor) for tensor in tensors]
        check = Call(kernels, Kind.CHECK, [tensors], [1.0])
        unscale = Call(kernels, Kind.UNSCALE, [tensors, outputs], [3.0])
        assert check.run() and unscale.run(), "finite tensors were reported as not finite"
        for tensor, output in zip(tensors, outputs):
            torch.testing.assert_close(output, (tensor.double() / 3).to(tensor.dtype))
        assert not Call(kernels, Kind.CHECK, [tensors], [3e38]).run(), "an overflowing product was missed"
        assert not Call(kernels, Kind.UNSCALE, [tensors, outputs], [2**-20]).run(), "an overflow was missed"
        for index, position in ((1, 0), (1, BLOCK - 1), (1, BLOCK), (1, -1), (-2, -1)):
            for bad in (math.inf, -math.inf, math.nan):
                tensors[index][position] = bad
                assert not check.run() and not unscale.run(), f"{bad} at [{index}][{position}] was missed"
            tensors[index][position] = 1


def expected_update(kind: Kind, *arrays: torch.Tensor) -> Tensors:
    grad, weight, *slots = (array.double() for array in arrays)
    grad, weight = grad * INV_SCALE, weight * (1 - DECAY)
    if kind == Kind.SGD:
        return [weight - LR * grad]
    if kind == Kind.ADAM:
        m, v = torch.lerp(slots[0], grad, RATE_1), torch.lerp(slots[1], grad * grad, RATE_2)
        return [weight - LR * m / (v.sqrt() + EPSILON), m, v]
    m = MOMENTUM * slots[0] - LR * grad
    return [weight + (MOMENTUM * m - LR * grad if kind == Kind.NESTEROV else m), m]


def check_updates(kernels: binding.Kernels, offset: int) -> None:
    for kind, (slots, scalars) in UPDATES.items():
        columns = [sample(offset) for _ in range(2 + slots)]
        before = [torch.cat(column) for column in columns]
        call = Call(kernels, kind, columns, scalars)
        call.finite.fill_(False)
        call.run()
        assert all(map(torch.equal, map(torch.cat, columns), before)), f"a skipped {kind.name} step wrote"
        call.finite.fill_(True)
        call.run()
        for column, expected in zip(columns[1:], expected_update(kind, *before)):
            torch.testing.assert_close(torch.cat(column), expected.float())


def check_copy(kernels: binding.Kernels, offset: int) -> None:
    sources, targets = sample(offset), sample(0)
    Call(kernels, Kind.COPY, [sources, targets], []).run()
    assert torch.equal(torch.cat(sources), torch.cat(targets)), "the copy differs"


def check_huge(kernels: binding.Kernels) -> bool:
    """Looks for sizes narrowed to 32 bits. Returns whether the GPU had room."""
    size = 2**32 + 5
    if torch.cuda.mem_get_info()[0] < 2.2 * size:
        return False
    tensor = torch.zeros(size, dtype=torch.float16)
    call = Call(kernels, Kind.CHECK, [[tensor]], [1.0])
    assert call.run(), "a huge finite tensor was reported as not finite"
    tensor[-1] = math.nan
    assert not call.run(), "a NaN past 2**32 elements was missed"
    return True


def median_seconds(variants: dict[str, Callable[[], Any]], on_gpu: bool) -> dict[str, float]:
    rounds, batch = (21, 20) if on_gpu else (3, 1)
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds + 1):
        for name, run in variants.items():
            wait()
            start = time.perf_counter()
            for _ in range(batch):
                run()
            wait()
            times[name].append((time.perf_counter() - start) / batch)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def benchmark(kernels: binding.Kernels, count: int, floats: int) -> None:
    shares = [2 ** (i // 2 % 7) if i % 2 == 0 else 0.02 for i in range(count)]
    sizes = [max(1, int(floats * share / sum(shares))) for share in shares]
    grads, weights, ms, vs = ([torch.rand(size) for size in sizes] for _ in range(4))
    source, target = torch.rand(sum(sizes)), torch.empty(sum(sizes))
    found, one, steps = torch.zeros(()), torch.ones(()), [torch.ones(()) for _ in sizes]
    adam = {"lr": LR, "beta1": 1 - RATE_1, "beta2": 1 - RATE_2, "weight_decay": DECAY / LR, "eps": EPSILON}
    seconds = median_seconds(
        {
            "copy": lambda: target.copy_(source),
            "all_finite": Call(kernels, Kind.CHECK, [grads], [1.0]).queue,
            "unscale_and_check": Call(kernels, Kind.UNSCALE, [grads, grads], [1.0]).queue,
            "adam": Call(kernels, Kind.ADAM, [grads, weights, ms, vs], UPDATES[Kind.ADAM][1]).queue,
            "torch unscale": lambda: torch._amp_foreach_non_finite_check_and_unscale_(grads, found, one),
            "torch adam": lambda: torch._fused_adamw_(
                weights, grads, ms, vs, [], steps, amsgrad=False, maximize=False, found_inf=found, **adam
            ),
        },
        source.is_cuda,
    )
    copy_rate = 8 * sum(sizes) / seconds["copy"]
    print(f"{count} tensors, {sum(sizes):,} floats; copy bandwidth {copy_rate / 1e9:.0f} GB/s")
    print(f"{'':<18}{'us':>10}{'GB/s':>8}{'of copy':>9}{'over PyTorch':>14}  target (90%, 1.0)")
    rows = (("all_finite", 4, "unscale"), ("unscale_and_check", 8, "unscale"), ("adam", 28, "adam"))
    for name, bytes_per_float, peer in rows:
        rate = bytes_per_float * sum(sizes) / seconds[name]
        share, speed = rate / copy_rate, seconds[f"torch {peer}"] / seconds[name]
        verdict = "met" if share >= 0.9 and speed > 1 else "missed"
        print(
            f"{name:<18}{seconds[name] * 1e6:>10.1f}{rate / 1e9:>8.0f}{share:>9.0%}{speed:>14.2f}  {verdict}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--nvcc", default="nvcc")
    parser.add_argument("--tensors", type=int, default=160)
    parser.add_argument("--floats", type=int, default=25_000_000, help="in all")
    args = parser.parse_args()
    if min(args.tensors, args.floats) < 1:
        parser.error("--tensors and --floats must be positive")
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. `--device cpu` runs the kernels' code on the host.")

    torch.set_default_device(args.device)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        try:
            if on_gpu:
                major, minor = torch.cuda.get_device_capability()
                kernels = binding.Kernels.for_gpu(args.nvcc, 10 * major + minor, Path(directory))
            else:
                kernels = binding.Kernels.for_host(Path(directory))
        except RuntimeError as error:
            sys.exit(f"Could not build the kernels: {error}")
    where = torch.cuda.get_device_name() if on_gpu else "the host: the timings say nothing about a GPU"
    print(f"PyTorch {torch.__version__} on {where}")
    for check in (check_finite, check_updates, check_copy):
        for offset in (0, 1):
            check(kernels, offset)
        print(f"{check.__name__}: passed")
    print(f"check_huge: {'passed' if on_gpu and check_huge(kernels) else 'skipped: needs 9 GiB on a GPU'}")
    benchmark(kernels, args.tensors, args.floats)


if __name__ == "__main__":
    main()
