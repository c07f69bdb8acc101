"""Reshaping a checkpoint's tensors for changed sensors and actions, keeping what was learned.

A new input gets zero weights, and a new output keeps the random weights of a new network. The
tensors are found by name, so a new kind of layer that reads sensors or actions needs a case in
`_Grower.find_axis`.
"""

import re
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.index_map import NEW, IndexMap
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.specs import BehaviorSpec, ObservationSpec
from trainer_service.policy import attention
from trainer_service.policy.normalizer import CLIP

# Matches the name of a tensor that belongs to one sensor. `_sensor_of` interprets the number.
_PER_SENSOR = re.compile(r"\.(?P<kind>images|normalizer\.sensors|embeddings)\.(?P<number>\d+)\.")
_STATISTICS = re.compile(r"\.normalizer\.sensors\.(?P<sensor>\d+)\.")
# A network has these parts only if the scene has a buffer, a goal, or that kind of action.
_OPTIONAL_PARTS = re.compile(r"\.(attention|goal_layers|heads\.(continuous|discrete))\.")
# In logits. A new choice is taken at most a seventh as often as the average old choice.
_NEW_CHOICE_HANDICAP = 2.0


class _Axis(NamedTuple):
    """The axis of a tensor whose length depends on the scene.

    Attributes:
        starts_at_zero: Whether new positions get zeros, rather than a new network's weights.
        reads: Set if the axis begins with the joined encodings of all sensors, or of all goals.
    """

    number: int
    indices: IndexMap
    starts_at_zero: bool = False
    reads: Literal["sensors", "goals"] | None = None


def grow(
    saved: Mapping[str, Array],
    fresh: Mapping[str, Array],
    change: SceneChange,
    settings: BehaviorSettings,
) -> dict[str, Array]:
    """Fit `saved` tensors to the shapes of a new network's `fresh` tensors, without Adam's.

    A tensor that differs for another reason, such as `hidden_units`, is returned as it is.
    """
    grower = _Grower(change, settings, fresh)
    tensors = grower.renumber(saved)
    _add_hypernetworks(tensors, fresh)
    grown = {}
    for name, tensor in tensors.items():
        if name in fresh:
            grown[name] = grower.reshape(name, tensor)
        elif not _OPTIONAL_PARTS.search(name):
            grown[name] = tensor  # It does not fit, and the loader will warn of that.
    _handicap_new_choices(grown, change)

    for name, tensor in fresh.items():
        is_added = grower.is_of_new_sensor(name) or _OPTIONAL_PARTS.search(name)
        if is_added and name not in grown:
            # A context layer adds to an embedding that is already trained, so it starts at zero.
            grown[name] = np.zeros_like(tensor) if ".context." in name else tensor
    return grown


def renew_constants(
    grown: Mapping[str, Array],
    fresh: Mapping[str, Array],
    change: SceneChange,
    settings: BehaviorSettings,
    constants: Mapping[int, Array],
) -> dict[str, Array]:
    """Reset the sensor entries that have been constant, and return the tensors that this changes.

    The weights of such entries were never trained, and would upset the network once the values
    vary. What the entries have been adding to a layer moves into the layer's bias.

    Args:
        grown: Tensors that fit the new scene.
        constants: By sensor index, the value of each constant entry, and NaN for the others.
    """
    grower = _Grower(change, settings, fresh)
    fitting = {
        name: tensor
        for name, tensor in grown.items()
        if name in fresh and tensor.shape == fresh[name].shape
    }
    renewed = {}
    for name in fitting:
        if grower.is_of_new_sensor(name):
            continue
        axis = grower.find_axis(name)
        if axis is None:
            continue
        if ".conditioned.generator." in name:
            return {}  # Weights that depend on the goal cannot move into a bias.
        if found := _STATISTICS.search(name):
            is_constant = ~np.isnan(constants.get(int(found["sensor"]), np.nan))
            renewed[name] = np.where(is_constant, fresh[name], grown[name])
        elif axis.reads:
            only_goals = axis.reads == "goals"
            inputs = grower.constant_inputs(name, constants, fitting, only_goals)
            columns = np.flatnonzero(~np.isnan(inputs))
            bias = name.removesuffix("weight") + "bias"
            added = grown[name][:, columns] @ inputs[columns]
            renewed[bias] = (grown[bias] + added).astype(grown[bias].dtype)
            renewed[name] = grown[name].copy()
            renewed[name][:, columns] = 0
    return renewed


class _Grower:
    """Works out, from a tensor's name, how a change of the scene moves the tensor's elements."""

    def __init__(
        self, change: SceneChange, settings: BehaviorSettings, fresh: Mapping[str, Array]
    ) -> None:
        self._change = change
        self._settings = settings
        self._fresh = fresh
        self._choices = IndexMap.joined(change.branches)
        self._actions = IndexMap.joined([change.continuous, self._choices])

    def renumber(self, saved: Mapping[str, Array]) -> dict[str, Array]:
        """Move each sensor's own tensors to its new index, and drop those of removed sensors."""
        change = self._change
        renumbered = {}
        new_index_of = {match.old_index: index for index, match in change.sensors.items()}
        for name, tensor in saved.items():
            found = _PER_SENSOR.search(name)
            if found is None:
                renumbered[name] = tensor
                continue
            index = new_index_of.get(_sensor_of(found, change.old))
            if index is None:
                continue
            kind = found["kind"]
            number = _buffers(change.new).index(index) if kind == "embeddings" else index
            renumbered[name.replace(found[0], f".{kind}.{number}.", 1)] = tensor
        return renumbered

    def is_of_new_sensor(self, name: str) -> bool:
        found = _PER_SENSOR.search(name)
        return found is not None and _sensor_of(found, self._change.new) not in self._change.sensors

    def reshape(self, name: str, saved: Array) -> Array:
        """Return a saved tensor in its new shape, or unchanged if the scene does not explain it."""
        axis = self.find_axis(name)
        if axis is None:
            return saved
        sources, old_size = axis.indices
        fresh = self._fresh[name]
        grown = np.zeros_like(fresh) if axis.starts_at_zero else fresh.copy()
        # These are views with the changing axis first, so writing to `after` fills `grown`.
        before = saved.swapaxes(0, axis.number)
        after = grown.swapaxes(0, axis.number)
        if before.shape != (old_size, *after.shape[1:]) or len(after) != len(sources):
            return saved
        is_kept = sources != NEW
        after[is_kept] = before[sources[is_kept]]
        return grown

    def constant_inputs(
        self,
        name: str,
        constants: Mapping[int, Array],
        tensors: Mapping[str, Array],
        only_goals: bool,
    ) -> Array:
        """Return what a layer has read of the constant entries, and NaN for its other inputs."""
        owner = ".".join(name.split(".")[:2]) if name.startswith("signals.") else "policy"
        parts = [np.zeros(0)]
        for index, sensor in enumerate(self._change.new.observations):
            width = _encoded_width(sensor, self._hidden_units(name), only_goals)
            if width == 0:
                continue
            values = constants.get(index, np.full(width, np.nan))
            normalizer = f"{owner}.normalizer.sensors.{index}"
            if f"{normalizer}.mean" in tensors:
                values = (values - tensors[f"{normalizer}.mean"]) / tensors[f"{normalizer}.std"]
                values = values.clip(-CLIP, CLIP)
            parts.append(values)
        return np.concatenate(parts)

    def find_axis(self, name: str) -> _Axis | None:
        """Find the axis of a tensor that runs over sensors' entries or over actions."""
        change = self._change
        choices = self._choices
        width = self._hidden_units(name)
        if found := _PER_SENSOR.search(name):
            return self._find_sensor_axis(name, found)
        match name.split("."):
            case [*_, "body" | "encoder" | "target" | "predictor", "layers", "0", "weight"]:
                return _Axis(1, self._body_inputs(name), starts_at_zero=True, reads="sensors")
            case [*owner, "conditioned", "generator", _]:
                generates_first_layer = ".".join([*owner, "layers.0.weight"]) not in self._fresh
                if generates_first_layer:
                    rows = self._body_inputs(name).by(IndexMap.same(width))
                    return _Axis(0, rows, starts_at_zero=True)
            case [*_, "goal_layers", "0", "weight"]:
                goals = self._encodings(width, only_goals=True)
                return _Axis(1, goals, starts_at_zero=True, reads="goals")
            case [*_, "attention", "own", "0", "weight"]:
                return _Axis(1, self._encodings(width), starts_at_zero=True, reads="sensors")
            case ["critic", "observer" | "actor" as embedding, "weight"]:
                extra = [self._actions] if embedding == "actor" else []
                return _Axis(1, self._inputs(width, extra), starts_at_zero=True, reads="sensors")
            case ["signals", "curiosity", "forward_model", "0", "weight"]:
                inputs = IndexMap.joined([IndexMap.same(width), self._actions])
                return _Axis(1, inputs, starts_at_zero=True)
            case ["signals", "curiosity", "inverse_model", "2", _]:
                return _Axis(0, self._actions)
            case ["policy", "heads", "continuous", *rest]:
                return _Axis(1 if rest == ["log_std"] else 0, change.continuous)
            case ["policy", "heads", "discrete", *_] | ["critic", "q1" | "q2", "heads", *_]:
                return _Axis(0, choices)
            case ["temperature", "log_weights"]:
                old = change.old.actions
                new = change.new.actions
                # SAC has one temperature for all continuous actions, and one for each branch.
                shared = IndexMap.resized(min(1, old.continuous_size), min(1, new.continuous_size))
                branches = IndexMap.resized(old.branches, new.branches)
                return _Axis(0, IndexMap.joined([shared, branches]))
        return None

    def _find_sensor_axis(self, name: str, found: re.Match[str]) -> _Axis | None:
        index = _sensor_of(found, self._change.new)
        sensor = self._change.new.observations[index]
        entries = self._change.sensors[index].entries
        owner = name[: found.end()]
        layer = name[found.end() :]
        if layer in ("mean", "std", "skipped"):
            return _Axis(0, entries)
        if layer in ("entity.weight", "convolutions.0.weight"):
            return _Axis(1, entries, starts_at_zero=True)
        has_convolutions = f"{owner}convolutions.0.weight" in self._fresh
        if layer == "dense.0.weight" and not has_convolutions:
            pixels = IndexMap.same(sensor.size // sensor.shape[0])
            return _Axis(1, entries.by(pixels), starts_at_zero=True)
        return None

    def _body_inputs(self, name: str) -> IndexMap:
        """Map the inputs of a body's first layer. Some bodies read actions after the sensors."""
        gail = self._settings.reward_signals.gail
        extra = []
        if name.startswith(("critic.q1.", "critic.q2.")):
            extra = [self._change.continuous]
        elif name.startswith("signals.gail.") and gail and gail.use_actions:
            extra = [self._actions, IndexMap.same(1)]  # The last input flags an episode's end.
        return self._inputs(self._hidden_units(name), extra)

    def _inputs(self, image_width: int, extra: Collection[IndexMap]) -> IndexMap:
        """Map the joined encodings of all sensors, followed by the `extra` inputs."""
        change = self._change
        # Attention pools all buffer sensors into one encoding, which follows the others.
        old_width = attention.WIDTH if _buffers(change.old) else 0
        width = attention.WIDTH if _buffers(change.new) else 0
        if any(index in change.sensors for index in _buffers(change.new)):
            pooled = IndexMap.same(width)
        else:
            pooled = IndexMap(np.full(width, NEW), old_width)
        return IndexMap.joined([self._encodings(image_width), pooled, *extra])

    def _encodings(self, image_width: int, *, only_goals: bool = False) -> IndexMap:
        """Map the joined encodings of the sensors that are not buffers."""
        old_sensors = self._change.old.observations
        old_widths = [_encoded_width(sensor, image_width, only_goals) for sensor in old_sensors]
        old_offsets = list(accumulate(old_widths, initial=0))
        parts = [np.zeros(0, int)]
        for index, sensor in enumerate(self._change.new.observations):
            width = _encoded_width(sensor, image_width, only_goals)
            sources = np.full(width, NEW)
            match = self._change.sensors.get(index)
            if match and width and old_widths[match.old_index]:
                offset = old_offsets[match.old_index]
                has_same_resolution = sensor.shape[1:] == old_sensors[match.old_index].shape[1:]
                if sensor.is_flat:
                    sources = match.entries.shifted(offset)
                elif has_same_resolution:
                    sources = offset + np.arange(image_width)
            parts.append(sources)
        return IndexMap(np.concatenate(parts), sum(old_widths))

    def _hidden_units(self, name: str) -> int:
        """Return the width of the network that a tensor is in. Reward signals have their own."""
        if name.startswith("signals."):
            signal = self._settings.reward_signals.enabled[name.split(".")[1]]
            return signal.network_settings.hidden_units
        return self._settings.network_settings.hidden_units


def _encoded_width(sensor: ObservationSpec, image_width: int, only_goals: bool) -> int:
    """Return how many inputs a sensor gives to a layer that reads the joined encodings."""
    if sensor.is_buffer or (only_goals and not sensor.is_goal):
        return 0
    return image_width if sensor.is_image else sensor.size


def _buffers(spec: BehaviorSpec) -> list[int]:
    return [index for index, sensor in enumerate(spec.observations) if sensor.is_buffer]


def _sensor_of(found: re.Match[str], spec: BehaviorSpec) -> int:
    """Return the index of the sensor that a tensor belongs to. Embeddings count only buffers."""
    number = int(found["number"])
    return _buffers(spec)[number] if found["kind"] == "embeddings" else number


def _add_hypernetworks(saved: dict[str, Array], fresh: Mapping[str, Array]) -> None:
    """Convert each body's last layer, in place, if a first goal sensor has made it a hypernetwork.

    The hypernetwork starts by generating the layer's old weights, whatever the goal is.
    """
    for name in fresh.keys() - saved.keys():
        if not name.endswith("conditioned.bias"):
            continue
        body = name.removesuffix("conditioned.bias")
        # Each plain layer has two tensors: a weight and a bias.
        plain_layers = sum(each.startswith(f"{body}layers.") for each in fresh) // 2
        last_layer = f"{body}layers.{plain_layers}"
        if f"{last_layer}.weight" not in saved:
            continue
        weight = saved.pop(f"{last_layer}.weight")
        saved[name] = saved.pop(f"{last_layer}.bias")
        generator = f"{body}conditioned.generator"
        saved[f"{generator}.bias"] = weight.T.ravel()
        saved[f"{generator}.weight"] = np.zeros((weight.size, len(weight)), weight.dtype)


def _handicap_new_choices(grown: Mapping[str, Array], change: SceneChange) -> None:
    """Start each new choice below its branch's mean, in place, since a random logit could win."""
    weight = grown.get("policy.heads.discrete.logits.weight")
    bias = grown.get("policy.heads.discrete.logits.bias")
    if weight is None or bias is None:
        return
    choices = change.new.actions.choices
    if len(weight) != choices or len(bias) != choices:
        return
    start = 0
    for sources, old_size in change.branches:
        kept = slice(start, start + old_size)
        added = slice(start + old_size, start + len(sources))
        if 0 < old_size < len(sources):
            weight[added] = weight[kept].mean(axis=0)
            bias[added] = bias[kept].mean() - _NEW_CHOICE_HANDICAP
        start += len(sources)
