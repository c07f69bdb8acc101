import math

import numpy as np
import pytest
import torch
from torch import distributions as reference

from tests.support.data import (
    DECISION,
    MEMORY,
    SPEC,
    TERMINATED,
    TRUNCATED,
    make_buffer,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    make_trajectories,
    run_update,
)
from trainer_service.algorithms.cloning import CloningMinibatch
from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import CloningSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec
from trainer_service.policy.distributions import SquashedGaussian


def sac_settings(memory=None, signals=None, **hyperparameters):
    return make_settings(
        trainer_type="sac",
        hyperparameters={"batch_size": 8} | hyperparameters,
        network_settings={"hidden_units": 16, "memory": memory},
        reward_signals=signals or {"extrinsic": {"gamma": 0.5}},
    )


def make_replay_buffer(settings, spec=SPEC):
    return ReplayBuffer(settings, Workshop(spec, torch.device("cpu"), 0, None))


def feed(settings, replay, ticks):
    """Yield each update's new steps and sampled steps.

    Three agents play episodes of 6 steps. An observation is 1000 * agent + the tick.
    """
    buffer = make_buffer(settings)
    memory_size = settings.policy.memory_size
    for tick in ticks:
        kind = TERMINATED if tick % 7 == 6 else DECISION
        agent = np.arange(3)
        rows = make_fragment([kind] * 3, SPEC, memory_size, agent=agent, obs_0=1000 * agent + tick)
        buffer.add(0, rows)
        if buffer.is_due:
            new = buffer.pop_trajectories()
            yield new, replay.add_and_sample(new)


def observed(steps, rows):
    return steps.rows.observations[0][rows, 0].astype(int)


@pytest.mark.parametrize("steps_per_update", [0.25, 1, 7.5])
def test_gradient_steps_follow_the_steps_after_the_first_ones(steps_per_update):
    settings = sac_settings(steps_per_update=steps_per_update, buffer_init_steps=300)
    new, sampled = zip(*feed(settings, make_replay_buffer(settings), range(500)), strict=True)
    assert max(map(len, new)) < 32 * steps_per_update + 3
    replayed = sum(len(each or ()) for each in sampled)
    assert replayed == 8 * ((sum(map(len, new)) - 300) // steps_per_update)


@pytest.mark.parametrize("buffer_size", [16, 50, 1000])
def test_the_newest_rows_are_replayed_each_with_its_own_outcome_and_none_twice(buffer_size):
    replay = make_replay_buffer(settings := sac_settings(buffer_size=buffer_size))
    for new, steps in list(feed(settings, replay, range(300))):
        before = observed(steps, steps.decision)
        assert (observed(steps, steps.outcome) == before + 1).all()
        assert (steps.rows.kind[steps.decision] == DECISION).all()
        newest = (observed(new, new.outcome) % 1000).max()
        assert newest - (before % 1000).min() < buffer_size / 3 + 26
    assert len(np.unique(replay._ring["obs_0"])) == min(buffer_size, 3 * (newest + 1))


def test_sequences_tile_each_episode_from_its_start_whatever_the_updates_cut():
    settings = sac_settings(MEMORY)
    *_, (_, steps) = feed(settings, make_replay_buffer(settings), range(100))
    sequences = np.split(
        observed(steps, steps.decision) % 1000, np.flatnonzero(steps.is_last)[:-1] + 1
    )
    old = {tuple(each % 7) for each in sequences if each[0] < 80}
    assert old == {(0, 1, 2, 3), (4, 5)}


def test_a_saved_replay_goes_on_at_once_even_in_a_smaller_buffer(tmp_path):
    hyperparameters = {"save_replay_buffer": True, "buffer_init_steps": 100}
    first = make_replay_buffer(settings := sac_settings(buffer_size=400, **hyperparameters))
    list(feed(settings, first, range(300)))
    second = make_replay_buffer(settings := sac_settings(buffer_size=200, **hyperparameters))
    first.save(file := tmp_path / "replay.npz")
    second.load(file)
    new, sampled = next(feed(settings, second, range(700, 800)))
    ticks = observed(sampled, sampled.decision) % 1000
    assert (observed(sampled, sampled.outcome) % 1000 == ticks + 1).all()
    assert (len(ticks), 200 < ticks.min() < 300) == (8 * len(new), True)
    with pytest.raises(CorralError, match="differ"):
        make_replay_buffer(sac_settings(), make_spec(sensors=[2])).load(file)
    file.write_bytes(file.read_bytes().replace(np.float32(290).tobytes(), bytes(4)))
    with pytest.raises(CorralError, match="damaged"):
        second.load(file)
    make_replay_buffer(sac_settings()).save(tmp_path / "unwanted")
    assert list(tmp_path.iterdir()) == [file]


def test_a_replay_that_no_machine_holds_is_refused():
    with pytest.raises(CorralError, match="Lower its buffer_size"):
        make_replay_buffer(sac_settings(buffer_size=10**15))


def test_the_squashed_density_is_that_of_a_transformed_gaussian_and_stays_finite():
    mean, log_std, raw = torch.tensor([[[0.3, -1.0]], [[-0.5, 0.4]], [[1.2, -2.0]]])
    expected = reference.TransformedDistribution(
        reference.Normal(mean, log_std.exp()), [reference.TanhTransform()]
    )
    found = SquashedGaussian(mean, log_std)
    torch.testing.assert_close(found.log_prob(raw), expected.log_prob(raw.tanh()))
    assert found.log_prob(100 * raw).isfinite().all()


def one_step_episodes(spec, settings, ending=TERMINATED, count=400, **columns):
    buffer = make_buffer(settings)
    buffer.add(0, make_fragment([DECISION, ending] * count, spec, obs_0=1, **columns))
    return buffer.pop_trajectories()


@pytest.mark.parametrize(("ending", "expected"), [(TERMINATED, 1.0), (TRUNCATED, 2.0)])
def test_q_is_bootstrapped_after_a_time_limit_and_only_then(ending, expected):
    spec = make_spec(ActionSpec(0, (1,)))
    settings = sac_settings(learning_rate=3e-3, tau=0.2)
    sac = make_optimizer(spec, settings, captures=True)
    last = run_update(sac, one_step_episodes(spec, settings, ending, reward=1))[-1]
    assert last["Policy/Extrinsic Value"] == pytest.approx(expected, abs=0.05)


def test_the_entropy_of_both_kinds_of_action_adds_to_a_value():
    spec = make_spec(ActionSpec(1, (4, 4)))
    settings = sac_settings(learning_rate=0, batch_size=4096, steps_per_update=4096)
    sac = make_optimizer(spec, settings)
    for name, tensor in sac.state().items():
        if ".heads." in name:
            tensor.zero_()
    (statistics,) = run_update(sac, one_step_episodes(spec, settings, count=4096))
    # With Q and V at 0, the target is -log p of tanh(u) for a standard normal u, plus log 4.
    u = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    target = -reference.Normal(0, 1).log_prob(u) + (1 - u.tanh() ** 2).log() + math.log(4)
    assert statistics["Losses/Value Loss"] == pytest.approx(
        0.5 * target.square().mean().item(), rel=0.02
    )


def test_the_weights_of_entropy_fall_while_it_is_above_its_target():
    settings = sac_settings(learning_rate=1e-2)
    last = run_update(make_optimizer(SPEC, settings), one_step_episodes(SPEC, settings, count=20))[
        -1
    ]
    for kind in ("Continuous", "Discrete"):
        assert last[f"Policy/{kind} Entropy Coeff"] == pytest.approx(math.exp(-0.2), abs=0.02)


def test_a_branch_is_not_asked_for_entropy_that_its_mask_forbids():
    settings = sac_settings(learning_rate=1e-2)
    only_one = [[1, 0, 0, 0, 1]]
    steps = one_step_episodes(SPEC, settings, count=20, action_mask=only_one, discrete=[[0, 1]])
    assert (
        run_update(make_optimizer(SPEC, settings), steps)[-1]["Policy/Discrete Entropy Coeff"] == 1
    )


@pytest.mark.parametrize(("apart", "expected"), [(None, 60), (0.5, 120), (40, 1)])
def test_reward_signals_learn_at_their_own_rate(apart, expected):
    settings = sac_settings(signals={"rnd": {}}, reward_signal_steps_per_update=apart)
    sac = make_optimizer(SPEC, settings)
    steps = one_step_episodes(SPEC, settings, count=30)
    statistics = run_update(sac, steps) + run_update(sac, steps)
    assert sum("Losses/RND Loss" in each for each in statistics) == expected


@pytest.mark.parametrize(("waiting", "expected"), [(0, 30), (10, 20), (99, 0)])
def test_cloning_follows_each_gradient_step_as_in_mlagents(waiting, expected):
    cloning = CloningSettings(demo_path="any", num_epoch=1, batch_size=40)
    settings = sac_settings(buffer_init_steps=waiting)
    sac = make_optimizer(SPEC, settings.model_copy(update={"behavioral_cloning": cloning}))
    minibatches = sac.prepare(one_step_episodes(SPEC, settings, count=30), 0.0).minibatches
    assert sum(isinstance(each, CloningMinibatch) for each in minibatches) == expected


@pytest.mark.parametrize(("ending", "last_value"), [(TERMINATED, 0), (TRUNCATED, 1)])
def test_an_n_step_return_stops_at_its_episodes_end(ending, last_value):
    sac = make_optimizer(SPEC, sac_settings(n_step=3))
    ticks = np.tile(np.arange(5), 20)
    rows = make_fragment(([DECISION] * 4 + [ending]) * 20, obs_0=ticks, reward=ticks)
    found = set()
    for minibatch in sac.prepare(make_trajectories(rows), 0).minibatches:
        data = minibatch.data
        seen = data.steps.rows.observations[0][:, 0]
        columns = seen[data.steps.decision], seen[data.steps.outcome], *data.rewards.T
        found |= set(
            map(tuple, torch.stack([*columns, *data.discounts.T], 1)[minibatch.indices].tolist())
        )
    assert found == {  # The first tick, the tick that is bootstrapped, the return, the discount.
        (0, 3, 1 + 2 / 2 + 3 / 4, 1 / 8),
        (1, 4, 2 + 3 / 2 + 4 / 4, last_value / 8),
        (2, 4, 3 + 4 / 2, last_value / 4),
        (3, 4, 4, last_value / 2),
    }


def test_n_step_returns_are_refused_with_memory():
    with pytest.raises(ValueError, match="with memory, n_step must be 1"):
        sac_settings({"sequence_length": 4}, n_step=2)


def test_a_new_ratio_of_steps_holds_only_for_the_steps_to_come():
    sac = make_optimizer(SPEC, settings := sac_settings(steps_per_update=8))
    steps = one_step_episodes(SPEC, settings, count=80)
    assert sac.prepare(steps, 0).rounds == 10
    sac.update_settings(sac_settings(steps_per_update=2))
    assert sac.prepare(steps, 0).rounds == 40


@pytest.mark.parametrize(
    ("sections", "share"),
    [
        ({}, 0.5),
        ({"auto": False}, 0),
        ({"reward_signals": {"gail": {"demo_path": "a.demo"}, "extrinsic": {}}}, 0),
    ],
)
def test_auto_replays_the_demonstrations_and_scales_their_rewards(sections, share):
    written = {"auto": True, "behavioral_cloning": {"demo_path": "a.demo"}} | sections
    hyperparameters = {"batch_size": 8, "normalize_returns": True}
    settings = make_settings(trainer_type="sac", hyperparameters=hyperparameters, **written)
    recorded = one_step_episodes(SPEC, settings, count=80, reward=7, continuous=0.5)
    sac = make_optimizer(SPEC, settings, demonstrations=recorded)
    prepared = sac.prepare(one_step_episodes(SPEC, settings, count=80, reward=0), 0)
    data = next(iter(prepared.minibatches)).data
    is_recorded = data.steps.reward == 7
    assert prepared.rounds == 80
    assert is_recorded.float().mean().item() == pytest.approx(share, abs=0.1)
    assert ((data.steps.applied[is_recorded] - 0.5).abs() < 1e-6).all()
    assert data.rewards.max() < 1
