import copy

import pytest
import torch

from trainer_service.compute.adam import Adam
from trainer_service.policy.layers import seeded


def test_it_steps_like_torchs_adam_and_keys_its_state_by_parameter_name():
    with seeded(0):
        ours = torch.nn.Linear(3, 2)
        inputs = torch.randn(5, 3)
    theirs = copy.deepcopy(ours)
    adam = Adam(ours.named_parameters())
    reference = torch.optim.Adam(theirs.parameters(), lr=0.1)
    for _ in range(5):
        adam.minimize(ours(inputs).square().sum(), torch.tensor(0.1))
        reference.zero_grad()
        theirs(inputs).square().sum().backward()
        reference.step()

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for name, parameter in theirs.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq"):
            expected = reference.state[parameter][moment]
            torch.testing.assert_close(adam.state()[f"{moment}.{name}"], expected)


def test_a_second_adam_over_some_of_the_parameters_leaves_the_first_in_charge_too():
    with seeded(0):
        network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    whole = Adam(network.named_parameters())
    part = Adam(network[1].named_parameters())
    before = [parameter.item() for parameter in network.parameters()]
    part.minimize(sum(network[1].parameters()).sum(), torch.tensor(0.5))
    whole.minimize(sum(p.sum() for p in network.parameters()), torch.tensor(0.25))
    moves = [old - new.item() for old, new in zip(before, network.parameters(), strict=True)]
    assert moves == pytest.approx([0.25, 0.25, 0.75, 0.75])
