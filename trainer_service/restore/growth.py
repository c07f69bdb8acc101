"""Reshaping a checkpoint's tensors for other sensors and actions, so that it acts as before.

A new input gets zero weights, and a new output keeps the random weights of a new network. The
tensors are found by name, so a new kind of layer that reads sensors or actions needs a case in
`_Grower.find_axis`.
"""

import re
from collections.abc import Collection, Mapping
from functools import partial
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

_PER_SENSOR = re.compile(r"\.(images|normalizer\.sensors|embeddings)\.(\d+)\.")
_STATISTICS = re.compile(r"\.normalizer\.sensors\.(\d+)\.")
_OPTIONAL_PARTS = re.compile(r"\.(attention|goal_layers|heads\.(continuous|discrete))\.")
_NEW_CHOICE_HANDICAP = 2.0  # in logits, so it is taken at most a seventh as often as the average


class _Axis(NamedTuple):
    number: int
    indices: IndexMap
    starts_at_zero: bool = False
    reads: Literal["sensors", "goals"] | None = None  # whose joined encodings come first on it


def grow(
    saved: Mapping[str, Array],
    fresh: Mapping[str, Array],
    change: SceneChange,
    settings: BehaviorSettings,
) -> dict[str, Array]:
    """Fit saved tensors to a new network, whose own are `fresh`. Neither has Adam's state.

    A tensor that differs for another reason, such as `hidden_units`, is returned as it is.
    """
    grower = _Grower(change, settings, fresh)
    tensors = grower.renumber(saved)
    _add_hypernetworks(tensors, fresh)
    grown = {
        name: grower.reshape(name, tensor) if name in fresh else tensor
        for name, tensor in tensors.items()
        if name in fresh or not _OPTIONAL_PARTS.search(name)
    }
    added = {
        name: np.zeros_like(tensor) if ".context." in name else tensor
        for name, tensor in fresh.items()
        if name not in grown and (grower.is_of_new_sensor(name) or _OPTIONAL_PARTS.search(name))
    }
    _handicap_new_choices(grown, change)
    return grown | added


def renew_constants(
    grown: Mapping[str, Array],
    fresh: Mapping[str, Array],
    change: SceneChange,
    settings: BehaviorSettings,
    constants: Mapping[int, Array],
) -> dict[str, Array]:
    """Return the tensors that change if the entries that have been constant are made new.

    Their weights were never trained, and would upset the network once the values vary. What they
    have added to a layer moves into its bias.

    Args:
        grown: Tensors that fit the new scene.
        constants: By sensor index, the value of each constant entry, and NaN for the others.
    """
    grower = _Grower(change, settings, fresh)
    fitting = {n: t for n, t in grown.items() if n in fresh and t.shape == fresh[n].shape}
    renewed = {}
    for name in fitting:
        if grower.is_of_new_sensor(name) or (axis := grower.find_axis(name)) is None:
            continue
        if ".conditioned.generator." in name:
            return {}  # Weights that depend on the goal cannot move into a bias.
        if found := _STATISTICS.search(name):
            is_constant = ~np.isnan(constants.get(int(found[1]), np.nan))
            renewed[name] = np.where(is_constant, fresh[name], grown[name])
        elif axis.reads:
            inputs = grower.constant_inputs(name, constants, fitting, axis.reads == "goals")
            columns = np.flatnonzero(~np.isnan(inputs))
            bias = name.removesuffix("weight") + "bias"
            added = grown[name][:, columns] @ inputs[columns]
            renewed[bias] = (grown[bias] + added).astype(grown[bias].dtype)
            renewed[name] = grown[name].copy()
            renewed[name][:, columns] = 0
    return renewed


class _Grower:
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
        now = {match.old_index: index for index, match in change.sensors.items()}
        for name, tensor in saved.items():
            if (found := _PER_SENSOR.search(name)) is None:
                renumbered[name] = tensor
            elif (index := now.get(_sensor_of(found, change.old))) is not None:
                number = _buffers(change.new).index(index) if found[1] == "embeddings" else index
                renumbered[name.replace(found[0], f".{found[1]}.{number}.", 1)] = tensor
        return renumbered

    def is_of_new_sensor(self, name: str) -> bool:
        found = _PER_SENSOR.search(name)
        return bool(found and _sensor_of(found, self._change.new) not in self._change.sensors)

    def reshape(self, name: str, saved: Array) -> Array:
        if (axis := self.find_axis(name)) is None:
            return saved
        (sources, old_size) = axis.indices
        fresh = self._fresh[name]
        grown = np.zeros_like(fresh) if axis.starts_at_zero else fresh.copy()
        before = saved.swapaxes(0, axis.number)
        after = grown.swapaxes(0, axis.number)
        if before.shape != (old_size, *after.shape[1:]) or len(after) != len(sources):
            return saved
        after[sources != NEW] = before[sources[sources != NEW]]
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
            if width := _encoded_width(sensor, self._hidden_units(name), only_goals):
                values = constants.get(index, np.full(width, np.nan))
                if (prefix := f"{owner}.normalizer.sensors.{index}") + ".mean" in tensors:
                    values = (values - tensors[f"{prefix}.mean"]) / tensors[f"{prefix}.std"]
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
                if ".".join([*owner, "layers.0.weight"]) not in self._fresh:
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
                first = IndexMap.resized(min(1, old.continuous_size), min(1, new.continuous_size))
                branches = IndexMap.resized(old.branches, new.branches)
                return _Axis(0, IndexMap.joined([first, branches]))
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
        if layer == "dense.0.weight" and f"{owner}convolutions.0.weight" not in self._fresh:
            pixels = IndexMap.same(sensor.size // sensor.shape[0])
            return _Axis(1, entries.by(pixels), starts_at_zero=True)
        return None

    def _body_inputs(self, name: str) -> IndexMap:
        gail = self._settings.reward_signals.gail
        extra = []
        if name.startswith(("critic.q1.", "critic.q2.")):
            extra = [self._change.continuous]
        elif name.startswith("signals.gail.") and gail and gail.use_actions:
            extra = [self._actions, IndexMap.same(1)]
        return self._inputs(self._hidden_units(name), extra)

    def _inputs(self, image_width: int, extra: Collection[IndexMap]) -> IndexMap:
        """Map the joined encodings of all sensors, followed by some other inputs."""
        change = self._change
        old_size, size = (attention.WIDTH * bool(_buffers(s)) for s in (change.old, change.new))
        pooled = IndexMap(np.full(size, NEW), old_size)
        if not change.sensors.keys().isdisjoint(_buffers(change.new)):
            pooled = IndexMap.same(size)
        return IndexMap.joined([self._encodings(image_width), pooled, *extra])

    def _encodings(self, image_width: int, *, only_goals: bool = False) -> IndexMap:
        """Map the joined encodings of the sensors that are not buffers."""
        width = partial(_encoded_width, image_width=image_width, only_goals=only_goals)
        old = self._change.old.observations
        *offsets, old_size = accumulate(map(width, old), initial=0)
        parts = [np.zeros(0, int)]
        for index, sensor in enumerate(self._change.new.observations):
            sources = np.full(width(sensor), NEW)
            match = self._change.sensors.get(index)
            if match and width(sensor) and width(earlier := old[match.old_index]):
                if sensor.is_flat:
                    sources = match.entries.shifted(offsets[match.old_index])
                elif sensor.shape[1:] == earlier.shape[1:]:
                    sources = offsets[match.old_index] + np.arange(image_width)
            parts.append(sources)
        return IndexMap(np.concatenate(parts), old_size)

    def _hidden_units(self, name: str) -> int:
        part, signal, *_ = f"{name}.".split(".")
        signals = self._settings.reward_signals.enabled
        owner = signals[signal] if part == "signals" else self._settings
        return owner.network_settings.hidden_units


def _encoded_width(sensor: ObservationSpec, image_width: int, only_goals: bool) -> int:
    if sensor.is_buffer or (only_goals and not sensor.is_goal):
        return 0
    return image_width if sensor.is_image else sensor.size


def _buffers(spec: BehaviorSpec) -> list[int]:
    return [index for index, sensor in enumerate(spec.observations) if sensor.is_buffer]


def _sensor_of(found: re.Match[str], spec: BehaviorSpec) -> int:
    """Return the index of the sensor that a tensor belongs to. Embeddings count only buffers."""
    return _buffers(spec)[int(found[2])] if found[1] == "embeddings" else int(found[2])


def _add_hypernetworks(saved: dict[str, Array], fresh: Mapping[str, Array]) -> None:
    """A first goal sensor replaces each body's last layer. Make that generate the old weights."""
    for name in fresh.keys() - saved.keys():
        if (body := name.removesuffix("conditioned.bias")) != name:
            layers = sum(each.startswith(f"{body}layers.") for each in fresh) // 2
            if (weight := saved.pop(f"{body}layers.{layers}.weight", None)) is not None:
                saved[name] = saved.pop(f"{body}layers.{layers}.bias")
                saved[f"{body}conditioned.generator.bias"] = weight.T.ravel()
                generator = np.zeros((weight.size, len(weight)), weight.dtype)
                saved[f"{body}conditioned.generator.weight"] = generator


def _handicap_new_choices(grown: Mapping[str, Array], change: SceneChange) -> None:
    """A random logit could outbid all the learned ones, so start below their mean instead."""
    weight, bias = (grown.get(f"policy.heads.discrete.logits.{key}") for key in ("weight", "bias"))
    if weight is None or bias is None or not len(weight) == len(bias) == change.new.actions.choices:
        return
    start = 0
    for sources, old_size in change.branches:
        kept = slice(start, start + old_size)
        added = slice(start + old_size, start + len(sources))
        if 0 < old_size < len(sources):
            weight[added] = weight[kept].mean(axis=0)
            bias[added] = bias[kept].mean() - _NEW_CHOICE_HANDICAP
        start += len(sources)
