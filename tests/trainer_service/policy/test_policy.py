import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from tests.support.data import GOAL, make_spec
from trainer_service.config.network import PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.policy.layers import seeded
from trainer_service.policy.normalizer import Normalizer
from trainer_service.policy.policy import MAX_WEIGHT_BYTES, Policy
from trainer_service.transport.endpoints import MAX_MESSAGE_BYTES
from workers.rollout.inference import sample_noise

MASK = torch.tensor([[1.0, 0, 1, 1, 1]])


def fixed_policy(**settings):
    """Its distributions ignore the observation."""
    policy = Policy(make_spec(), PolicySettings(**settings)).requires_grad_(False)
    gaussian, categorical = policy.heads.values()
    gaussian.mean.weight.zero_()
    gaussian.mean.bias.copy_(torch.tensor([1.5, -6.0]))
    gaussian.log_std.copy_(torch.tensor([0.5, 2.0]).log())
    categorical.logits.weight.zero_()
    categorical.logits.bias.copy_(torch.tensor([1.0, 50, 3, 4, 1]).log())
    return policy


def act(policy, rows):
    noise = sample_noise(np.random.default_rng(0), policy.spec.actions, rows)
    noise = {name.removesuffix("_noise"): torch.from_numpy(each) for name, each in noise.items()}
    return policy.act([torch.zeros(rows, 1)], MASK.expand(rows, -1), torch.zeros(rows, 0), noise)


def test_samples_follow_the_masked_distribution():
    raw = act(fixed_policy(), 20_000).raw
    assert raw["continuous"].mean(0).tolist() == pytest.approx([1.5, -6], abs=0.05)
    assert raw["continuous"].std(0).tolist() == pytest.approx([0.5, 2], abs=0.05)
    first, second = (choices.bincount() / 20_000 for choices in raw["discrete"].T)
    assert first[1] == 0
    assert [*first.tolist(), *second.tolist()] == pytest.approx([0.25, 0, 0.75, 0.8, 0.2], abs=0.01)


def test_log_probs_are_per_dimension_and_entropy_is_mean_plus_sum():
    policy = fixed_policy()
    choice = act(policy, 5)
    normal = Normal(torch.tensor([1.5, -6.0]), torch.tensor([0.5, 2.0]))
    branches = Categorical(torch.tensor([0.25, 0, 0.75])), Categorical(torch.tensor([0.8, 0.2]))
    discrete = [b.log_prob(a) for b, a in zip(branches, choice.raw["discrete"].T, strict=True)]
    expected = torch.column_stack([normal.log_prob(choice.raw["continuous"]), *discrete])

    log_probs, entropy = policy.evaluate(torch.zeros(5, 128), MASK.expand(5, -1), choice.raw)
    torch.testing.assert_close(choice.log_probs, expected)
    torch.testing.assert_close(log_probs, expected)
    expected_entropy = normal.entropy().mean() + sum(branch.entropy() for branch in branches)
    torch.testing.assert_close(entropy, expected_entropy.expand(5))


def test_a_deterministic_policy_takes_the_mode_and_unity_gets_a_clipped_third():
    choice = act(fixed_policy(deterministic=True), 1)
    assert choice.raw["continuous"].tolist() == [[1.5, -6]]
    assert choice.for_unity["continuous"].tolist() == [[0.5, -1]]
    assert choice.for_unity["discrete"].tolist() == [[2, 0]]


def test_weights_start_as_in_mlagents():
    with seeded(0):
        policy = Policy(make_spec(ActionSpec(50, (50,)), (100,)), PolicySettings(hidden_units=400))
    weights = {name: t.std().item() for name, t in policy.state_dict().items() if "weight" in name}
    assert list(weights.values()) == pytest.approx([1 / 10, 1 / 20, 0.2 / 20, 0.1 / 20], rel=0.03)


def test_the_normalizer_keeps_the_moments_of_all_that_it_has_seen():
    readings = np.random.default_rng(0).normal([1000, 0], [5, 0.1], (300, 2)).astype(np.float32)
    normalizer = Normalizer([ObservationSpec("", (2,))], enabled=True)
    for part in np.split(readings, [1, 120]):
        normalizer.absorb([torch.from_numpy(part)])

    # ML-Agents starts from one sample of 0 and a sum of squares of 1.
    seen = np.vstack([[0, 0], readings])
    std = np.sqrt(seen.var(axis=0) + 1 / len(seen))
    (found,) = normalizer([torch.tensor([[1010.0, 0.1], [1e9, -1e9]])])
    np.testing.assert_allclose(found, [([1010, 0.1] - seen.mean(0)) / std, [5, -5]], rtol=1e-4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_spec(sensors=()), "observes nothing"),
        (make_spec(ActionSpec()), "has no actions"),
        (make_spec(ActionSpec(0, (2, 0))), "branch of size 0"),
        (
            make_spec(sensors=[ObservationSpec("Eye", (3, 19, 30))]),
            "'Eye' is 30 by 19 .* or use resnet",
        ),
    ],
)
def test_an_unusable_behavior_is_named(spec, message):
    with pytest.raises(CorralError, match=message):
        Policy(spec, PolicySettings())


@pytest.mark.parametrize("width", [512, 4096])
def test_a_hypernetwork_too_large_to_send_is_refused_before_it_is_built(width):
    assert MAX_WEIGHT_BYTES < MAX_MESSAGE_BYTES
    spec = make_spec(sensors=(GOAL, 5))
    with pytest.raises(CorralError, match="`goal_conditioning_type: none`"):
        Policy(spec, PolicySettings(hidden_units=width))
    Policy(spec, PolicySettings(hidden_units=512, goal_conditioning_type="none"))


def test_any_other_policy_too_large_to_send_is_refused(monkeypatch):
    monkeypatch.setattr("trainer_service.policy.policy.MAX_WEIGHT_BYTES", 1 << 20)
    with pytest.raises(CorralError, match=r"at least 2 MiB.* Lower `hidden_units`, or use smaller"):
        Policy(make_spec(), PolicySettings(hidden_units=512, num_layers=3))
