import pytest
import torch

from trainer_service.compute.adam import Adam
from trainer_service.compute.soap import SOAP
from trainer_service.policy.layers import seeded

RATE = torch.tensor(0.02)


def correlated_regression(inputs=12, outputs=6):
    """A layer, and a loss whose inputs are a hundred times wider in some directions than others."""
    with seeded(0):
        mixing = torch.linalg.qr(torch.randn(inputs, inputs)).Q
        readings = (torch.randn(512, inputs) * torch.logspace(0, -2, inputs)) @ mixing
        wanted = readings @ torch.randn(inputs, outputs)
        layer = torch.nn.Linear(inputs, outputs)
    return layer, lambda: (layer(readings) - wanted).square().mean()


def final_loss(make_optimizer):
    layer, loss = correlated_regression()
    optimizer = make_optimizer(layer.named_parameters())
    for update in range(60):
        optimizer.begin_update()
        for _ in range(30):
            optimizer.minimize(loss(), RATE * (1 - update / 60))
    return loss().item()


def test_it_fits_correlated_inputs_far_better_than_adam():
    assert final_loss(lambda named: SOAP(named, rotated=["weight"])) < final_loss(Adam) / 10


def test_new_bases_leave_the_momentum_and_the_gradients_length_as_they_were():
    layer, loss = correlated_regression()
    soap = SOAP(layer.named_parameters(), rotated=["weight"])
    state = soap.state()

    def momentum():
        return state["basis.0.weight"] @ state["exp_avg.weight"] @ state["basis.1.weight"].T

    soap.minimize(loss(), RATE)
    before = momentum()
    soap.begin_update()
    assert not state["basis.1.weight"].equal(torch.eye(12))
    torch.testing.assert_close(momentum(), before)
    gradients = torch.autograd.grad(loss(), list(layer.parameters()))
    length = torch.cat([each.flatten() for each in gradients]).norm()
    torch.testing.assert_close(soap.minimize(loss(), RATE).norm(), length)


@pytest.mark.parametrize(
    ("shape", "axes"), [((128, 128), "01"), ((256, 256), "1"), ((256, 600), "0"), ((600, 600), "")]
)
def test_a_large_matrix_is_rotated_on_one_side_or_none(shape, axes):
    soap = SOAP([("w", torch.nn.Parameter(torch.zeros(shape)))], rotated=["w"])
    assert "".join(name[6] for name in soap.state() if name.startswith("basis.")) == axes
