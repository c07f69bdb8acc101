"""Generative adversarial imitation (arXiv 1606.03476), optionally with VAIL (arXiv 1810.00821)."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from typing_extensions import override

from trainer_service.compute.batch import Batch, upload
from trainer_service.compute.workshop import Workshop
from trainer_service.config.rewards import GAILSettings
from trainer_service.core.arrays import Array
from trainer_service.policy.body import Body
from trainer_service.policy.layers import OneHot, linear, xavier_linear
from trainer_service.rewards.signal import LearnedSignal

_MAX_REWARD = -math.log(1e-7)
_PENALTY_WEIGHT = 10.0
_LATENT_SIZE = 128
_KL_TARGET = 0.5
_BETA_RATE = 0.0005


class _Bottleneck(nn.Module):
    """VAIL's noisy latent code, which limits the discriminator's information about its input."""

    beta: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.mean = linear(inputs, _LATENT_SIZE, gain=0.1)
        self.log_std = nn.Parameter(torch.zeros(_LATENT_SIZE))
        self.register_buffer("beta", torch.zeros(()))

    def kl_loss(self, means: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss that limits the information, and statistics. Also adapt its weight."""
        # Twice the divergence from N(0, 1), which is the quantity that ML-Agents holds to 0.5.
        log_variance = 2 * self.log_std
        kl = (means.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean()
        loss = self.beta.clone() * (kl - _KL_TARGET)
        self.beta.add_(_BETA_RATE * (kl.detach() - _KL_TARGET)).clamp_(min=0.0)
        return loss, {"Losses/GAIL KL Loss": kl.detach(), "Policy/GAIL Beta": self.beta.clone()}


class GAIL(LearnedSignal):
    """Rewards the steps that a discriminator D mistakes for steps of the demonstrations."""

    @override
    def __init__(self, settings: GAILSettings, shop: Workshop) -> None:
        super().__init__(settings, shop)
        actions = shop.spec.actions
        self._use_actions = settings.use_actions
        self._rng = shop.rng("gail")
        self._expert = Batch.upload(shop.demonstrations(settings.demo_path), shop.device)
        extra_size = actions.continuous_size + actions.choices + 1 if self._use_actions else 0
        self.one_hot = OneHot(actions)
        self.encoder = Body(shop.spec, settings.network_settings, extra_size)
        self.bottleneck = _Bottleneck(self.encoder.width) if settings.use_vail else None
        width = _LATENT_SIZE if self.bottleneck else self.encoder.width
        self.head = xavier_linear(width, 1, gain=0.2)
        self._build_optimizer()
        self.absorb(self._expert)

    @override
    def draw(self, steps: int) -> dict[str, Tensor]:
        drawn: dict[str, Array] = {
            "expert_steps": self._rng.integers(len(self._expert), size=steps),
            "expert_fraction": self._rng.random(steps, np.float32),
        }
        if self.bottleneck is not None:
            for name, rows in (("latent_noise", 2 * steps), ("penalty_noise", steps)):
                drawn[name] = self._rng.standard_normal((rows, _LATENT_SIZE), np.float32)
        return {name: upload(array, self._device) for name, array in drawn.items()}

    @override
    def update(self, batch: Batch, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        expert_steps = self._expert.select(drawn["expert_steps"])
        policy = self._inputs(batch)
        expert = self._inputs(expert_steps)

        latents = self._encode([torch.cat(pair) for pair in zip(policy, expert, strict=True)])
        logits = self._noisy_logits(latents, drawn.get("latent_noise"))
        policy_logits, expert_logits = logits.chunk(2)
        # softplus(-x) is -log D, and softplus(x) is -log(1 - D).
        cross_entropy = (softplus(-expert_logits) + softplus(policy_logits)).mean()
        penalty = _PENALTY_WEIGHT * self._gradient_penalty(policy, expert, drawn)
        loss = cross_entropy + penalty
        statistics = {
            "Losses/GAIL Loss": cross_entropy.detach(),
            "Policy/GAIL Policy Estimate": policy_logits.detach().sigmoid().mean(),
            "Policy/GAIL Expert Estimate": expert_logits.detach().sigmoid().mean(),
            "Policy/GAIL Grad Mag Loss": penalty.detach(),
        }
        if self.bottleneck is not None:
            kl_loss, kl_statistics = self.bottleneck.kl_loss(latents)
            loss = loss + kl_loss
            statistics = statistics | kl_statistics
        self._minimize(loss)
        return statistics

    @override
    def reward(self, batch: Batch) -> Tensor:
        logits = self.head(self._encode(self._inputs(batch)))[:, 0]
        return softplus(logits).clamp(max=_MAX_REWARD)

    def _inputs(self, batch: Batch) -> list[Tensor]:
        inputs = list(self.normalizer(batch.observations))
        if self._use_actions:
            parts = batch.applied, self.one_hot(batch.actions["discrete"]), batch.ended[:, None]
            inputs.append(torch.cat(parts, dim=1))
        return inputs

    def _encode(self, inputs: Sequence[Tensor]) -> Tensor:
        features: Tensor = self.encoder(inputs)
        return features if self.bottleneck is None else self.bottleneck.mean(features)

    def _noisy_logits(self, latents: Tensor, noise: Tensor | None) -> Tensor:
        if self.bottleneck is not None and noise is not None:
            latents = latents + noise * self.bottleneck.log_std.exp()
        logits: Tensor = self.head(latents)
        return logits[:, 0]

    def _gradient_penalty(
        self, policy: Sequence[Tensor], expert: Sequence[Tensor], drawn: Mapping[str, Tensor]
    ) -> Tensor:
        """Keep D's gradient norm near 1 between policy and expert steps (arXiv 1704.00028)."""
        fraction = drawn["expert_fraction"]
        interpolated = [
            torch.lerp(start, end, fraction.view(-1, *[1] * (start.ndim - 1))).requires_grad_()
            for start, end in zip(policy, expert, strict=True)
        ]
        latents = self._encode(interpolated)
        estimates = self._noisy_logits(latents, drawn.get("penalty_noise")).sigmoid()
        gradients = torch.autograd.grad(
            estimates.sum(), interpolated, create_graph=True, materialize_grads=True
        )
        squares = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).square()
        return ((squares.sum(dim=1) + 1e-7).sqrt() - 1).square().mean()
