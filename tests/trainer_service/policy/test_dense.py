import pytest
import torch

from trainer_service.policy import dense


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("rows", [(64,), (8, 9)])
def test_a_large_layer_has_torchs_results_and_both_of_its_derivatives(monkeypatch, rows):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    layer = dense.Dense(200, 180)
    inputs = torch.randn(*rows, 200, requires_grad=True)

    def derivatives(outputs):
        (slope,) = torch.autograd.grad(outputs.tanh().sum(), inputs, create_graph=True)
        loss = slope.square().mean() + outputs.mean()
        return outputs, slope, torch.autograd.grad(loss, [inputs, *layer.parameters()])

    with torch.profiler.profile() as profile:
        layer(inputs)
    assert "mkldnn::_linear_pointwise" in [event.name for event in profile.events()]
    expected = derivatives(torch.nn.functional.linear(inputs, layer.weight, layer.bias))
    torch.testing.assert_close(derivatives(layer(inputs)), expected, rtol=1e-4, atol=1e-5)
