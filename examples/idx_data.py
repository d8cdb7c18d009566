"""Reads MNIST or Fashion-MNIST from IDX files, or the subset that comes with these examples."""

from __future__ import annotations

import gzip
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

SUBSET = Path(__file__).resolve().parent / "fashion_mnist_subset"


class DataError(ValueError):
    """A data file is missing or damaged."""


class Data(NamedTuple):
    """Images are uint8 rows of 784 pixels; labels are uint8, 0 to 9."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


def load(directory: str | None = None) -> Data:
    folder = Path(directory).expanduser() if directory else SUBSET
    return Data(*_pair(folder, "train"), *_pair(folder, "t10k"))


def _pair(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images_path, labels_path = _find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1)
    images, labels = _read(images_path, 3), _read(labels_path, 1)
    if images.shape[1:] != (28, 28) or not len(images):
        raise DataError(f"{images_path} holds an array of shape {images.shape}, not images of 28 x 28")
    if len(images) != len(labels):
        raise DataError(f"{images_path} holds {len(images)} images, but {labels_path} {len(labels)} labels")
    if labels.max() > 9:
        raise DataError(f"{labels_path} holds the label {labels.max()}; expected 0 to 9")
    return images.reshape(-1, 784), labels


def _find(folder: Path, stem: str, rank: int) -> Path:
    names = [f"{stem}{joint}idx{rank}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder / names[0]} is missing (also looked for {', '.join(names[1:])})")


def _read(path: Path, rank: int) -> np.ndarray:
    try:
        content = path.read_bytes()
        # Browsers unpack downloads and keep the name, so the content decides.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or cannot be read: {error}") from None
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is truncated, or is not an IDX file of bytes with {rank} dimensions")
    shape = struct.unpack(f">{rank}I", content[4:header])
    expected, found = int(np.prod(np.array(shape, object))), len(content) - header
    if found != expected:
        problem = "truncated" if found < expected else "too long"
        raise DataError(f"{path} is {problem}: its header promises {expected} bytes, and it has {found}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
