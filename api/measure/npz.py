"""Reads chosen rows of chosen arrays in an .npz file. NumPy itself loads an array only whole."""

from __future__ import annotations

import contextlib
import zipfile
import zlib
from pathlib import Path
from typing import IO, Iterator, NamedTuple

import numpy as np
from numpy.lib import format as npy

_CHUNK = 1 << 22
# zipfile has the last two for an unknown compression, and for a password.
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)


class DataError(Exception):
    """The data does not suit the model, or cannot be read."""


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        except _DAMAGE as error:
            raise DataError(f"{path} cannot be read ({error}): write it with numpy.savez") from None

    def header(self, name: str) -> Header:
        with self._opened(name) as (header, _):
            return header

    def rows(self, name: str, wanted: np.ndarray) -> np.ndarray:
        """`array[wanted]`, for ascending indices. A scalar is returned as it is."""
        with self._opened(name) as ((shape, is_fortran_order, dtype), stream):
            if not shape:
                return _take(stream, dtype, 1).reshape(())
            width = int(np.prod(shape[1:]))
            result = np.empty((len(wanted), width), dtype)
            if is_fortran_order:
                # As pandas gives it: a column's values lie together.
                for column, block in _blocks(stream, dtype, width, shape[0]):
                    result[:, column : column + len(block)] = block[:, wanted].T
                return result.reshape(len(wanted), *shape[:0:-1]).transpose(0, *range(len(shape) - 1, 0, -1))
            for row, block in _blocks(stream, dtype, int(wanted[-1]) + 1, width):
                start, stop = np.searchsorted(wanted, [row, row + len(block)])
                result[start:stop] = block[wanted[start:stop] - row]
            return result.reshape(len(wanted), *shape[1:])

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[Header, IO[bytes]]]:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as stream:
                is_first_version = npy.read_magic(stream) == (1, 0)
                read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                header = Header(*read(stream))
                size = np.prod(header.shape, dtype=float) * header.dtype.itemsize
                if not (header.dtype.hasobject or 0 <= size <= archive.getinfo(f"{name}.npy").file_size):
                    raise ValueError(f"it is shorter than its shape {header.shape} says")
                yield header, stream
        except _DAMAGE as error:
            raise DataError(f"the array {name!r} of {self.path} cannot be read: {error}") from None


def _blocks(stream: IO[bytes], dtype: np.dtype, count: int, length: int) -> Iterator[tuple[int, np.ndarray]]:
    """The first `count` runs of `length` elements, in blocks, each with the index of its first run."""
    step = max(_CHUNK // max(length * dtype.itemsize, 1), 1)
    for first in range(0, count, step):
        runs = min(step, count - first)
        yield first, _take(stream, dtype, runs * length).reshape(runs, length)


def _take(stream: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
