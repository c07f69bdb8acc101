"""One player that is stepped by blocking calls."""

import os
import secrets
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypedDict

import numpy as np

from corral.runtime.options.values import overrides
from trainer_service.config.loading import load_configuration
from trainer_service.config.parameters import SamplerSettings
from trainer_service.config.parsing.validation import validate
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.protocol import Brain, Lesson, Notice, Sampler
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from workers.envs.environment import PlayerLeftError
from workers.envs.player import Player
from workers.envs.player_group import player_seeds, standalone_group
from workers.envs.unity.channels import SideChannel
from workers.rollout.validation import first_allowed_actions

Parameters = Mapping[str, float | Mapping[str, Any]]
"""Environment parameters: numbers, or samplers as a YAML file gives them."""

_SEED_RANGE = 2**31  # Gymnasium's seeds may be larger than Unity's.


class BuildOptions(TypedDict, total=False):
    """Each option after `side_channels` means what the same flag of `corral train` means."""

    parameters: Parameters
    side_channels: Sequence[SideChannel]
    no_graphics: bool
    num_areas: int
    time_scale: float
    width: int
    height: int
    quality_level: int
    target_frame_rate: int
    capture_frame_rate: int
    base_port: int
    timeout_wait: float


class Build:
    """Starts a player, and holds it at its latest tick that has decisions or endings.

    Attributes:
        tick: The tick that the next `step` or `reset` answers.
        has_unsent_parameters: Whether a parameter has been set since the last reply.
        close: Ends the player. It also runs when the build is collected, and at Python's exit.
    """

    tick: Tick
    _player: Player
    _lesson: Lesson  # the parameters that the player has been sent
    _is_at_start: bool  # whether the player has not moved since it was seeded

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        env_args: Sequence[str],
        seed: int | None,
        options: BuildOptions,
    ) -> None:
        if unknown := options.keys() - BuildOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if isinstance(env_args, str):
            raise CorralError("env_args is a list of words, not one string.")
        env_path = None if path is None else os.fspath(path)
        flags = {**options, "env": env_path, "env_args": [str(word) for word in env_args]}
        settings = load_configuration(None, overrides(flags)).settings
        self.is_editor = path is None
        self._engine = settings.engine
        self._seed = secrets.randbelow(10_000) if seed is None else seed
        self._parameters: dict[str, SamplerSettings] = {}
        self.has_unsent_parameters = False
        self.set_parameters(options.get("parameters", {}))

        channels = options.get("side_channels", ())
        resources = ExitStack()
        self._group = resources.enter_context(
            standalone_group(settings, os.environ, _show_notice, channels)
        )
        self.close = weakref.finalize(self, resources.close)
        with self.closing_on_error():
            self._launch()

    @contextmanager
    def closing_on_error(self) -> Iterator[Self]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def set_parameters(self, parameters: Parameters) -> None:
        """Send environment parameters with the next step or reset."""
        for name, value in parameters.items():
            if not name.isascii():
                raise CorralError(f"Unity reads only ASCII names of parameters, not {name!r}.")
            if isinstance(value, Mapping):
                sampler = dict(value)
            else:
                sampler = {"sampler_type": "constant", "sampler_parameters": {"value": value}}
            self._parameters[name] = validate(SamplerSettings, sampler)
            self.has_unsent_parameters = True

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        """Begin every agent's episode. Unity is seeded only as it starts, so a seed restarts it."""
        self._check_open()
        self.set_parameters((options or {}).get("parameters", {}))
        if self.is_editor:  # Only the user can restart the Editor.
            seed = None
        keeps_seed = seed is None or seed == self._seed
        if self._is_at_start and keeps_seed and not self.has_unsent_parameters:
            return
        if seed is None:
            self._player.request_reset()
            self._reply({})
            self._skip_to_decisions()
            self._is_at_start = False
        else:
            self._seed = seed
            with self.closing_on_error():
                self._launch()

    def step(self, actions: Mapping[Brain, Actions]) -> Tick:
        """Answer the tick. A brain that is left out gets neutral actions."""
        all_actions = {
            brain: actions[brain] if brain in actions else neutral_actions(entries)
            for brain, entries in self.tick.decisions.items()
        }
        self._is_at_start = False
        self._reply(all_actions)
        return self.tick

    def _launch(self) -> None:
        self._group.stop()
        self._begin_lesson(serial=0)
        seeds = player_seeds(self._seed % _SEED_RANGE, numbers=[0])
        self._group.start(seeds, self._engine, self._lesson)
        self._player = self._group.players[0]
        self.tick = self._receive()
        self._skip_to_decisions()
        self._is_at_start = True

    def _begin_lesson(self, serial: int) -> None:
        """Take up the parameters that have been set, and seed their samplers as a run does."""
        samplers = {}
        for index, (name, settings) in enumerate(self._parameters.items()):
            seed = settings.sampler_parameters.seed
            if seed == -1:
                seed = self._seed % _SEED_RANGE + index
            samplers[name] = Sampler(settings.sampler_type, settings.values, seed)
        self._lesson = Lesson(serial, samplers)
        self.has_unsent_parameters = False

    def _skip_to_decisions(self) -> None:
        while not self.tick.decisions:
            self._reply({})

    def _check_open(self) -> None:
        if not self.close.alive:
            raise CorralError("The environment is closed.")

    def _reply(self, actions: Mapping[Brain, Actions]) -> None:
        self._check_open()
        if self.has_unsent_parameters:
            self._begin_lesson(self._lesson.serial + 1)
        with self.closing_on_error():  # An interrupted exchange cannot be taken up again.
            self._player.reply(actions, self._lesson)
            self.tick = self._receive()
            if self.tick.is_first:
                raise CorralError("The Editor has started again, so its episodes are lost.")

    def _receive(self) -> Tick:
        try:
            while self._player.tick is None:
                self._group.wait()
                self._player.poll(self._lesson, self._group.check_cameras)
        except PlayerLeftError as refusal:
            raise CorralError(str(refusal) or "The Editor has left Play mode.") from None
        return self._player.tick


def _show_notice(notice: Notice) -> None:
    """By default, `logging` would hide the notice that asks the user to press Play."""
    sys.stderr.write(f"{printable(notice.text)}\n")


def neutral_actions(entries: AgentSteps) -> Actions:
    """Return zeros, and each branch's first allowed choice."""
    spec = entries.spec.actions
    continuous = np.zeros((len(entries), spec.continuous_size), np.float32)
    return Actions(continuous, first_allowed_actions(entries.action_mask, spec).copy())
