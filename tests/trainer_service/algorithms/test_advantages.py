import numpy as np
import pytest
import torch
from torch import tensor

from trainer_service.algorithms.advantages import generalized_advantages, standardized


def test_advantages_worked_by_hand():
    # δ = 1 + 0.5·2 - 1 = 1;  0 + 0.5·4 - 2 = 0;  2 + 0.5·6 - 4 = 1;  then, apart, 3 + 0 - 1 = 2.
    # With a decay of 0.5·0.8 = 0.4, going backwards:  1;  0 + 0.4·1;  1 + 0.4·0.4.
    advantages = generalized_advantages(
        reward=tensor([1.0, 0, 2, 3]),
        value=tensor([1.0, 2, 4, 1]),
        next_value=tensor([2.0, 4, 6, 0]),
        is_last=tensor([False, False, True, True]),
        gamma=0.5,
        lambd=0.8,
    )
    assert advantages.tolist() == pytest.approx([1.16, 0.4, 1, 2])


def test_the_parallel_scan_equals_the_plain_recursion_on_long_trajectories():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 3001)).astype(np.float32)
    is_last = np.append(rng.random(3000) < 0.002, True)
    expected = np.zeros(3001)
    later = 0.0
    for t in reversed(range(3001)):
        later = 0.0 if is_last[t] else later
        later = expected[t] = reward[t] + 0.999 * next_value[t] - value[t] + 0.999 * later
    arrays = map(torch.from_numpy, (reward, value, next_value, is_last))
    found = generalized_advantages(*arrays, gamma=0.999, lambd=1.0)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_standardizing_uses_the_population_deviation_and_survives_a_constant():
    assert standardized(tensor([1.0, 5])).tolist() == [-1, 1]
    assert standardized(tensor([3.0])).tolist() == [0]
