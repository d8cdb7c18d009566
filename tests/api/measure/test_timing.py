"""Paired timing of runners whose times are scripted."""

import numpy as np
import pytest

from castwise.measure import timing
from castwise.measure.progress import Progress
from castwise.verification import speed


class Scripted:
    def __init__(self, times):
        self.times, self.rounds = times, 0

    def seconds(self):
        self.rounds += 1
        return self.times[self.rounds - 1]


def time_pair(gain, scatter, seed=0):
    """The ratio found, and the rounds that it took."""
    noise = np.random.RandomState(seed).lognormal(0, scatter, (2, 1000))
    baseline = Scripted(noise[0] * gain)
    with Progress("tune", True, np.inf) as progress:
        return timing.time_pair(baseline, Scripted(noise[1]), progress)[1], baseline.rounds


@pytest.mark.parametrize("gain", [0.5, 0.95, 1.06, 2])
def test_a_quiet_machine_needs_three_rounds(gain):
    assert time_pair(gain, 0.001) == (pytest.approx(gain, rel=0.01), 3)


@pytest.mark.parametrize("gain", [0.94, 1.1])
def test_a_noisy_one_gets_as_many_as_tell_the_faster(gain):
    wrong = [(time_pair(gain, 0.15, seed)[0] > speed.MARGIN) != (gain > 1) for seed in range(200)]
    assert np.mean(wrong) < 0.06


def test_three_long_rounds_that_leave_doubt_do_not_decide(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_PER_PAIR", 0)
    baseline = Scripted([0.98, 1.0, 1.05] + [1.13] * 9)
    with Progress("tune", True, np.inf) as progress:
        assert timing.time_pair(baseline, Scripted([1] * 12), progress)[1] == 1.13
    assert baseline.rounds == 7
