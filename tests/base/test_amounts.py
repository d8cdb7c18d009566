import pytest

from castwise.base.amounts import duration, to_bytes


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


def test_a_duration_has_the_unit_that_needs_no_exponent():
    texts = [duration(seconds) for seconds in (1e-12, 4.33e-6, 0.0152, 0.9999, 4321)]
    assert texts == ["0 µs", "4.33 µs", "15.2 ms", "1 s", "4,321 s"]
