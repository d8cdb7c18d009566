import pytest

from castwise.base.amounts import to_bytes


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (4096, 4096),
        (3e8, 300_000_000),
        ("4096", 4096),
        ("12 b", 12),
        ("300MB", 300_000_000),
        ("300mb", 300_000_000),
        ("1.5 GiB", 3 * 2**29),
        (" .5kib ", 512),
    ],
)
def test_amounts(given, expected):
    assert to_bytes(given) == expected


@pytest.mark.parametrize(
    "given", [0, -1, 0.5, float("nan"), float("inf"), "", "MB", "-1MB", "3 GG", True, [1]]
)
def test_anything_else_is_refused(given):
    with pytest.raises((ValueError, TypeError), match="memory_limit must be"):
        to_bytes(given)
