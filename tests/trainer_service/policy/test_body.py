import contextvars

import pytest
import torch

from tests.support.data import BUFFER, GOAL, make_spec
from trainer_service.config.network import NetworkSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ObservationSpec
from trainer_service.policy import attention, layers
from trainer_service.policy.attention import EntityAttention
from trainer_service.policy.body import Body, uses_bf16
from trainer_service.policy.layers import seeded
from trainer_service.policy.memory import Memory
from trainer_service.policy.normalizer import Normalizer


def make_body(sensors, **options):
    with seeded(0):
        return Body(make_spec(sensors=sensors), NetworkSettings(hidden_units=8, **options))


@pytest.mark.parametrize(
    ("encoder", "min_side", "flat_size"),
    [
        ("simple", 20, 32 * 9 * 9),
        ("nature_cnn", 36, 64 * 7 * 7),
        ("resnet", 15, 32 * 9 * 9),
        ("match3", 5, 144 * 80 * 80),
        ("fully_connected", 1, 3 * 84 * 84),
    ],
)
def test_each_encoder_has_mlagents_shape_and_minimum_size(encoder, min_side, flat_size):
    def for_side(side):
        return make_body([ObservationSpec("", (3, side, side))], vis_encode_type=encoder)

    assert for_side(84).state_dict()["images.0.dense.0.weight"].shape == (8, flat_size)
    assert for_side(min_side)([torch.rand(2, 3, min_side, min_side)]).shape == (2, 8)
    with pytest.raises(CorralError, match=rf"at least {min_side}|shape \[3, 0, 0\]"):
        for_side(min_side - 1)


def test_only_vectors_are_standardised_and_only_bytes_are_scaled():
    sensors = [ObservationSpec("", (1, 1, 1), is_8_bit=bit) for bit in (True, False)]
    normalizer = Normalizer([*sensors, ObservationSpec("", (1, 1))], enabled=True)
    readings = [
        torch.full((1, 1, 1, 1), 51).byte(),
        torch.full((1, 1, 1, 1), 7.0),
        torch.ones(1, 1, 1),
    ]
    normalizer.absorb(readings)
    assert [each.item() for each in normalizer(readings)] == pytest.approx([0.2, 7, 1])


def test_attention_equals_torchs_own_over_the_entities_that_are_present():
    with seeded(0), torch.no_grad():
        ours = EntityAttention([BUFFER], context_size=0)
        entities = torch.randn(1, 4, 3)
        for parameter in ours.parameters():
            parameter.normal_(0, 0.1)
    entities[0, 1] = 0.05  # A sum of squares under 0.01 is an empty row.
    present = torch.nn.functional.silu(ours.embeddings[0](entities[:, [0, 2, 3]], None))
    embedded = torch.layer_norm(present, [128])
    heads = (f(embedded).view(3, 4, 32).transpose(0, 1) for f in (ours.query, ours.key, ours.value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
    expected = torch.layer_norm(embedded + ours.output(attended), [128]).mean(dim=1)
    torch.testing.assert_close(ours([entities], []), expected)


def test_entities_count_in_any_order_and_there_may_be_none():
    body = make_body([BUFFER, 2])
    own = torch.ones(1, 2)
    entities = torch.arange(12.0).view(1, 4, 3)
    torch.testing.assert_close(body([entities, own]), body([entities.flip(1), own]))
    assert not body([entities, own]).allclose(body([entities.flip(2), own]))
    assert body([entities * 0, own]).isfinite().all()


def test_under_hyper_a_goal_is_an_input_and_also_makes_the_last_layers_weights():
    body = make_body([3, GOAL], num_layers=2)
    assert [layer.weight.shape for layer in body.layers] == [(8, 5)]
    with torch.no_grad():
        body.layers[0].weight[:, 3:] = 0
    first, second = body([torch.ones(2, 3), torch.eye(2)])
    assert not first.allclose(second)
    assert make_body([3, GOAL], goal_conditioning_type="none").conditioned is None


def test_memory_starts_with_both_forget_biases_at_one():
    state = Memory(inputs=3, size=4).state_dict()
    for bias in ("lstm.bias_ih_l0", "lstm.bias_hh_l0"):
        assert state[bias].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("share_present", [0.0, 0.3, 1.0])
def test_skipping_absent_entities_and_repeated_goals_changes_no_result(monkeypatch, share_present):
    body = make_body([BUFFER, BUFFER, GOAL, 3]).double()
    with seeded(0):
        inputs = [torch.randn(16, *each.shape).double() for each in (BUFFER, BUFFER, GOAL)]
        for entities in inputs[:2]:
            entities *= torch.rand(*entities.shape[:2], 1) < share_present
        inputs[2:] = inputs[2][torch.randint(3, [16])], torch.randn(16, 3).double()

    def features_and_gradients():
        features = body(inputs)
        return features, torch.autograd.grad(features.square().sum(), list(body.parameters()))

    skipping = features_and_gradients()
    for module in (attention, layers):
        monkeypatch.setattr(module, "can_skip_work", lambda _tensor: False)
    torch.testing.assert_close(skipping, features_and_gradients(), rtol=1e-5, atol=1e-6)


def test_every_kind_of_sensor_can_be_encoded_in_bf16():
    body = make_body(sensors := [BUFFER, GOAL, ObservationSpec("", (3, 20, 20))])
    with seeded(0):
        inputs = [torch.rand(4, *sensor.shape) for sensor in sensors]
    (context := contextvars.copy_context()).run(uses_bf16.set, True)
    torch.testing.assert_close(context.run(body, inputs), body(inputs), rtol=0.05, atol=0.02)
