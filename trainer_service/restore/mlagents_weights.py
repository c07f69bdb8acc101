"""Translating an ML-Agents 1.x checkpoint into corral's tensor names and conventions."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec
from trainer_service.policy import attention

# corral's prefix for each module that ML-Agents saves. Adam's states are keyed by position, and
# are not imported.
_MODULES = {
    "Policy": "policy.",
    "Optimizer:critic": "critic.",
    "Optimizer:q_network": "critic.",
    "Optimizer:value_network": "critic.value.",
    "Optimizer:target_network": "critic.target.",
    "Module:Curiosity": "signals.curiosity.",
    "Module:GAIL": "signals.gail.",
    "Module:RND-pred": "signals.rnd.predictor.",
    "Module:RND-target": "signals.rnd.target.",
}
# Applied in order. A name that ends in `#n` is the nth part of a tensor that is joined later.
_RENAMES = (
    (r"^policy\.value_heads", "critic.value_heads"),  # under `shared_critic`
    (r"value_heads\.value_heads", "heads"),
    (r"(q\d)_network", r"\1"),
    (r"action_model\._continuous_distribution\.mu", "heads.continuous.mean"),
    (r"action_model\._continuous_distribution\.log_sigma", "heads.continuous.log_std"),
    (r"action_model\..*branches\.(\d+)\.(\w+)", r"heads.discrete.logits.\2#\1"),
    # POCA's critic
    (r"^critic\.group_body\.observation_encoder", "critic.senses.observation_encoder"),
    (r"group_body\.obs_encoder\.self_ent_encoder\.seq_layers\.0", "observer"),
    (r"group_body\.obs_action_encoder\.self_ent_encoder\.seq_layers\.0", "actor"),
    (r"group_body\.self_attn", "attention"),
    (r"group_body\.linear_encoder", "_body_endoder"),
    (r"group_body\.lstm", "memory"),
    (r"group_body\._current_max_agents", "most_members"),
    # The reward signals
    (r"_state_encoder", "encoder"),
    (r"(predictor|target)\._encoder", r"\1"),
    (r"inverse_model_action_encoding\.0\.seq_layers", "inverse_model"),
    (r"continuous_action_prediction\.(\w+)", r"inverse_model.2.\1#0"),
    (r"discrete_action_prediction\.(\w+)", r"inverse_model.2.\1#1"),
    (r"forward_model_next_state_prediction\.0\.seq_layers", "forward_model"),
    (r"forward_model_next_state_prediction\.1", "forward_model.2"),
    (r"_estimator\.0", "head"),
    (r"_z_mu_layer", "bottleneck.mean"),
    (r"_z_sigma", "bottleneck.sigma"),
    (r"\._beta", ".bottleneck.beta"),
    # Any body. ML-Agents counts Swish as a layer, so its linear layers are numbered 0, 2, 4.
    (r"network_body\.lstm", "trunk.memory"),
    (r"network_body", "trunk.body"),
    (r"_body_endoder\.layers\.\d+\.hypernet\.5", "conditioned.generator"),
    (r"_body_endoder\.layers\.\d+\.hypernet", "conditioned.goal_layers"),
    (
        r"observation_encoder\.processors\.(\d+)\.(conv_layers|sequential)",
        r"images.\1.convolutions",
    ),
    (r"observation_encoder\.processors\.(\d+)\.dense(\.0)?", r"images.\1.dense.0"),
    (r"observation_encoder\.x_self_encoder\.seq_layers", "attention.own"),
    (r"observation_encoder\.rsa", "attention"),
    (r"fc_q", "query"),
    (r"fc_k", "key"),
    (r"fc_v", "value"),
    (r"fc_out", "output"),
)
_LAYER = re.compile(r"_body_endoder\.(?:seq_)?layers\.(\d+)\.(\w+)")
_BRANCH = re.compile(r"action_model\..*branches\.(\d+)\.bias")
_POLICY_BIAS = re.compile(r"policy\.trunk\.body\.(layers\.\d+|conditioned)\.bias")
_EMBEDDING = re.compile(r"(.*)observation_encoder\.processors\.(\d+)\.self_ent_encoder\..*\.weight")
_MOMENTS = re.compile(
    r"(policy|signals\.\w+)\..*observation_encoder\.processors\.(\d+)\.normalizer\.running_mean"
)
# What is dropped: ML-Agents' constants for Unity, its duplicate names, and converted tensors.
_LEFTOVER = re.compile(r"policy\.\w+|.*\.processors\..*|.*\.sigma")
# Tensors that ML-Agents does not save, which keep their initial values. A `has_learned` of 0 only
# mutes curiosity for one update.
_CORRAL_ONLY = re.compile(r"temperature\..*|.*\.has_learned")


class MLAgentsCheckpoint(NamedTuple):
    """The step, and the tensors under corral's names."""

    step: int
    tensors: Mapping[str, Array]


def read_mlagents_checkpoint(path: Path, state: Mapping[str, Tensor]) -> MLAgentsCheckpoint:
    """Read a `.pt` file without running any code that it may hold.

    Args:
        state: The optimizer's current tensors, which supply the few that ML-Agents does not save.

    Raises:
        CorralError: The file is unreadable, too old, or not such a checkpoint.
    """
    try:
        modules = _load(path)
        is_too_old = any(
            "network_body.linear_encoder." in name for name in modules.get("Policy", ())
        )
        (step,) = modules["global_step"].values()
        tensors = {name: t for name, t in state.items() if _CORRAL_ONLY.fullmatch(name)}
        if not is_too_old:
            tensors |= _translate(modules)
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        is_finite = all(t.isfinite().all() for t in tensors.values())
        step = max(0, int(step))
    except OSError as error:
        raise CorralError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    except Exception:  # torch.load and a file of another shape can raise almost anything.
        raise CorralError(
            f"{path} is damaged, holds more than tensors, or is not a checkpoint of ML-Agents 1.x."
        ) from None
    if is_too_old:
        raise CorralError(
            f"{path} is too old: it comes from ML-Agents 0.25 or earlier, and corral reads the "
            "checkpoints of 0.26 (release 17) and later. Start a new run with another --run-id."
        )
    if not is_finite:
        raise CorralError(f"{path} holds NaN or infinity. Use an earlier checkpoint of that run.")
    return MLAgentsCheckpoint(step, arrays)


def read_actions(path: Path) -> ActionSpec:
    """Read the actions of a file that `read_mlagents_checkpoint` has accepted."""
    policy = _load(path).get("Policy", {})
    branches = {}
    for name, bias in policy.items():
        if match := _BRANCH.fullmatch(name):
            branches[int(match[1])] = len(bias)
    continuous = len(policy.get("action_model._continuous_distribution.mu.bias", ()))
    return ActionSpec(continuous, tuple(branches[index] for index in sorted(branches)))


def has_hypernetwork(tensors: Mapping[str, Array], owner: str = "policy") -> bool:
    return any(name.startswith(f"{owner}.") and ".conditioned." in name for name in tensors)


def infer_settings(tensors: Mapping[str, Array]) -> dict[str, Any]:
    """Recover the size of the network from a checkpoint's translated tensors."""
    biases = [tensor for name, tensor in tensors.items() if _POLICY_BIAS.fullmatch(name)]
    network = {
        "normalize": any(name.startswith("policy.normalizer.") for name in tensors),
        "num_layers": len(biases),
        "hidden_units": len(biases[0]) if biases else None,
    }
    is_shared = not any(name.startswith("critic.trunk.") for name in tensors)
    hyper = {"goal_conditioning_type": "hyper"}
    goal_settings = hyper if has_hypernetwork(tensors) else {}
    signals = ("curiosity", "gail", "rnd")
    return {
        "network_settings": network | goal_settings,
        "hyperparameters": {"shared_critic": is_shared},
        "reward_signals": {
            name: {"network_settings": hyper}
            for name in signals
            if has_hypernetwork(tensors, f"signals.{name}")
        },
    }


def _load(path: Path) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return dict(torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True))


def _translate(modules: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for module, prefix in _MODULES.items():
        saved = modules.get(module, {})
        if module == "Optimizer:critic" and any("action_model" in name for name in saved):
            continue  # A shared critic duplicates the policy's tensors.
        is_poca = "network_body._current_max_agents" in saved
        for name, tensor in saved.items():
            own_name = name.replace("network_body", "group_body") if is_poca else name
            tensors[_apply_renames(prefix + own_name)] = tensor
    tensors = _renumber_layers(_join_parts(tensors))
    tensors |= _split_embeddings(tensors) | _convert_normalizers(tensors) | _convert_scales(tensors)
    return {name: tensor for name, tensor in tensors.items() if not _LEFTOVER.fullmatch(name)}


def _apply_renames(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _join_parts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Concatenate ML-Agents' layers for the action branches into corral's single layer."""
    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        joined_name, _, index = name.partition("#")
        parts[joined_name][int(index or 0)] = tensor
    joined = {}
    for name, by_index in parts.items():
        ordered = [by_index[index] for index in sorted(by_index)]
        joined[name] = torch.cat(ordered) if len(ordered) > 1 else ordered[0]
    return joined


def _renumber_layers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Number a body's linear layers 0, 1, 2, where ML-Agents has 0, 2, 4."""

    def renamed(name: str) -> str:
        layer = name.rpartition(".")[0]
        if f"{layer}.weight" not in tensors:  # A hypernetwork generates this layer's weight.
            return _LAYER.sub(r"conditioned.\2", name)
        return _LAYER.sub(lambda match: f"layers.{int(match[1]) // 2}.{match[2]}", name)

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _split_embeddings(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split each layer over [agent's state, entity] into two layers whose outputs are summed."""
    embeddings = [
        (match[1], int(match[2]), name) for name in tensors if (match := _EMBEDDING.fullmatch(name))
    ]
    split: dict[str, Tensor] = {}
    counts: dict[str, int] = defaultdict(int)
    for body, _sensor_index, name in sorted(embeddings):
        prefix = f"{body}attention.embeddings.{counts[body]}"
        counts[body] += 1
        weight = tensors[name]
        bias = tensors[name.removesuffix("weight") + "bias"]
        if f"{body}attention.own.0.weight" in tensors:
            split[f"{prefix}.context.weight"] = weight[:, : attention.WIDTH]
            split[f"{prefix}.context.bias"] = torch.zeros_like(bias)
            weight = weight[:, attention.WIDTH :]
        split[f"{prefix}.entity.weight"] = weight
        split[f"{prefix}.entity.bias"] = bias
    return split


def _convert_normalizers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert each body's sum of squares to a standard deviation in corral's normaliser."""
    converted: dict[str, Tensor] = {}
    for name, mean in tensors.items():
        match = _MOMENTS.fullmatch(name)
        if match is None or len(mean) == 0:
            continue
        owner, sensor_index = match.groups()
        source = name.removesuffix(".running_mean")
        target = f"{owner}.normalizer.sensors.{sensor_index}"
        count = tensors[f"{source}.normalization_steps"]
        converted[f"{target}.count"] = count
        converted[f"{target}.mean"] = mean
        converted[f"{target}.skipped"] = torch.zeros(len(mean)).long()
        converted[f"{target}.std"] = (tensors[f"{source}.running_variance"] / count).sqrt()
    return converted


def _convert_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that corral stores on another scale than ML-Agents does."""
    rescaled = {}
    for name, tensor in tensors.items():
        if ".attention.query." in name:
            # ML-Agents divides the scores by sqrt(4 * head width), and corral by sqrt(head width).
            rescaled[name] = tensor / 2
        elif name.endswith("bottleneck.sigma"):
            rescaled[name.replace("sigma", "log_std")] = tensor.abs().clamp(min=1e-7).log()
    return rescaled
