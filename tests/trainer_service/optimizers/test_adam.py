import copy

import torch

from trainer_service.optimizers.adam import Adam
from trainer_service.policy.layers import seeded


def test_it_steps_like_torchs_adam_and_keys_its_state_by_parameter_name():
    with seeded(0):
        ours, inputs = torch.nn.Linear(3, 2), torch.randn(5, 3)
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours.named_parameters()), torch.optim.Adam(theirs.parameters(), lr=0.1)
    for _ in range(5):
        adam.minimize(ours(inputs).square().sum(), 0.1)
        reference.zero_grad()
        theirs(inputs).square().sum().backward()
        reference.step()

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for name, parameter in theirs.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq"):
            expected = reference.state[parameter][moment]
            torch.testing.assert_close(adam.state()[f"{moment}.{name}"], expected)
