import pytest
import torch
from torch import tensor

from trainer_service.algorithms.losses import clipped_policy_loss, lag_weights, max_gains


def test_the_policy_loss_clips_each_dimension_and_only_where_it_would_gain():
    # Ratios 1.5 and 0.5 with advantage 2:  min(3, 2.4) = 2.4;  min(1, 1.6) = 1.
    # The same with advantage -1:  min(-1.5, -1.2) = -1.5;  min(-0.5, -0.8) = -0.8.
    log_probs = tensor([[0.3, 0.1]] * 2).log().requires_grad_()
    proximal = tensor([[0.2, 0.2]] * 2).log()
    advantage = tensor([[2.0], [-1]])
    max_gain = max_gains(advantage, torch.ones(2, 2), tensor(False), epsilon=0.2)
    loss = clipped_policy_loss(log_probs, proximal, advantage, max_gain)
    loss.backward()
    assert loss.item() == pytest.approx(-(2.4 + 1 - 1.5 - 0.8) / 4)
    assert log_probs.grad.flatten().tolist() == pytest.approx([0, -1 / 4, 1.5 / 4, 0])


@pytest.mark.parametrize(
    ("advantage", "acted", "proximal", "now", "pulls"),
    [
        (1, 0.2, 0.22, 0.23, True),
        (1, 0.2, 0.3, 0.3, False),  # Earlier updates have already done what this step asks.
        (-1, 0.2, 0.1, 0.1, False),
        (-1, 0.2, 0.3, 0.3, True),  # They have gone the other way.
        (1, 0.2, 0.1, 0.11, True),
        (1, 0.2, 0.1, 0.13, False),  # This update has gone far enough.
    ],
)
def test_a_stale_step_pulls_only_near_both_earlier_policies(advantage, acted, proximal, now, pulls):
    acted, proximal, now = (tensor([[p]]).log() for p in (acted, proximal, now))
    weights = lag_weights(proximal, acted, cap=10)
    advantage = tensor([[advantage]])
    max_gain = max_gains(advantage, weights, tensor(False), epsilon=0.2)
    clipped_policy_loss(now.requires_grad_(), proximal, weights * advantage, max_gain).backward()
    assert bool(now.grad) == pulls


@pytest.mark.parametrize(("agreeing", "limit"), [(50, 1.2), (90, 1.5 * 1.2)])
def test_the_clip_around_the_acting_policy_is_lifted_while_fresh_steps_confirm_the_progress(
    agreeing, limit
):
    # The updates since have favoured all 100 actions, of which so many turn out to be good.
    advantage = torch.where(torch.arange(100) < agreeing, 1.0, -1.0)[:, None]
    max_gain = max_gains(advantage, torch.full((100, 1), 1.5), tensor(False), epsilon=0.2)
    assert max_gain[0].item() == pytest.approx(limit)


def test_steps_of_the_untrained_policy_are_not_clipped_around_it():
    is_initial = tensor([[True], [False]])
    max_gain = max_gains(torch.ones(2, 1), torch.full((2, 1), 1.5), is_initial, epsilon=0.2)
    assert max_gain.flatten().tolist() == pytest.approx([1.5 * 1.2, 1.2])


def test_lag_weights_are_capped_ratios():
    weights = lag_weights(tensor([0.2, 0.9]).log(), tensor([0.4, 0.01]).log(), cap=10)
    assert weights.tolist() == pytest.approx([0.5, 10])
