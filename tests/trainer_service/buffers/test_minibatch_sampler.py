import numpy as np
import torch

from trainer_service.buffers.minibatch_sampler import MinibatchSampler


def sample(lengths, batch_size, sequence_length, epochs=1, **options):
    is_last = np.concatenate([np.arange(length) == length - 1 for length in lengths])
    rng = np.random.default_rng(0)
    cpu = torch.device("cpu")
    return list(
        MinibatchSampler(batch_size, sequence_length, epochs, rng, cpu, **options).sample(is_last)
    )


def test_sequences_are_whole_in_order_and_never_cross_a_trajectorys_end():
    sequences = set()
    for steps, first_steps, (grid_indices, _, max_length) in sample(
        [7, 1, 3, 2], batch_size=7, sequence_length=3
    ):
        grid = (
            torch.full([max_length * 2], -1).index_copy(0, grid_indices, steps).view(max_length, 2)
        )
        assert grid[0].equal(first_steps)
        sequences |= {tuple(step for step in column if step >= 0) for column in grid.T.tolist()}
    assert sequences == {(0, 1, 2), (3, 4, 5), (6,), (7,), (8, 9, 10), (11, 12)}


def test_max_steps_per_epoch_shortens_each_epoch():
    assert len(sample([100], 10, 1, epochs=3)) == 30
    assert len(sample([100], 10, 1, epochs=3, max_steps_per_epoch=25)) == 6
    assert len(sample([100], 10, 1, epochs=3, max_steps_per_epoch=1)) == 3


def test_ragged_sequences_take_few_shapes_and_every_step_counts_about_equally():
    lengths = np.random.default_rng(0).integers(1, 65, 60)
    minibatches = sample(lengths, batch_size=256, sequence_length=64, epochs=40)
    assert len({each.shape for each in minibatches}) < 32 < len(minibatches) / 10
    for steps, _, (grid_indices, grid_steps, _) in minibatches:
        assert len(steps) - len(steps.unique()) < 16
        assert steps[grid_steps[grid_indices]].equal(steps)
    uses = torch.cat([each.steps for each in minibatches]).bincount()
    assert 40 <= uses.min() <= uses.max() < 55


def test_sequences_of_one_length_repeat_no_step():
    for steps, *_ in sample([6] * 32, batch_size=128, sequence_length=8):
        assert len(steps.unique()) == len(steps) == 96
