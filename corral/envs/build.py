"""One player that is stepped by blocking calls."""

import os
import secrets
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from corral.runtime.options.values import overrides
from trainer_service.config.loading import load_configuration
from trainer_service.config.parameters import SamplerSettings
from trainer_service.config.parsing.validation import validate
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.protocol import Brain, Notice, Sampler
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, AgentSteps, Reply, Tick
from trainer_service.transport.tokens import without_token
from workers.envs.environment import Environment, PlayerLeftError, PlayerSetup
from workers.envs.registry import kind_of
from workers.envs.selector import WakeableSelector
from workers.envs.unity.channels import SideChannel
from workers.plan import PlayerPlan
from workers.rollout.validation import first_allowed_actions

Parameters = Mapping[str, float | Mapping[str, Any]]
"""Environment parameters: numbers, or samplers as a YAML file gives them."""

_POLL_INTERVAL_S = 0.1
_EXIT_TIMEOUT_S = 10.0


class BuildOptions(TypedDict, total=False):
    """All but the first two mean what the flags of `corral train` mean."""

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
        tick: Awaits the next `step` or `reset`.
        unsent: The parameters that have been set since the last reply.
    """

    tick: Tick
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
        flags = {**options, "env": path and os.fspath(path), "env_args": list(map(str, env_args))}
        settings = load_configuration(None, overrides(flags)).settings
        self.is_editor = path is None
        self._seed = secrets.randbelow(10_000) if seed is None else seed
        self._parameters: dict[str, SamplerSettings] = {}
        self.unsent: set[str] = set()
        self.set_parameters(options.get("parameters", {}))

        self._resources = ExitStack()
        self._player = ExitStack()
        self.close = weakref.finalize(self, self._resources.close)
        logs = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="corral-logs-"))
        selector = self._resources.enter_context(closing(WakeableSelector()))
        self._resources.push(self._player)
        plan = PlayerPlan.of(settings, Path(logs), Path.cwd(), without_token(os.environ))
        channels = options.get("side_channels", ())
        self._setup = PlayerSetup(
            plan, 0, 0, settings.engine, selector, _show_notice, channels=channels
        )
        with self.closing_on_error():
            kind_of(plan.env.env_path).check(plan)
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
            constant = {"sampler_type": "constant", "sampler_parameters": {"value": value}}
            settings = dict(value) if isinstance(value, Mapping) else constant
            self._parameters[name] = validate(SamplerSettings, settings)
            self.unsent.add(name)

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        """Begin every agent's episode. Unity is seeded only as it starts, so a seed restarts it."""
        self._check_open()
        self.set_parameters((options or {}).get("parameters", {}))
        is_reseeded = seed is not None and not self.is_editor
        if self._is_at_start and not self.unsent and (not is_reseeded or seed == self._seed):
            return
        if seed is not None and is_reseeded:
            self._seed = seed
            with self.closing_on_error():
                self._launch()
        else:
            self._reply(Reply(parameters=self._take_unsent(), reset=True))
            self._skip_to_decisions()
        self._is_at_start = is_reseeded

    def step(self, actions: Mapping[Brain, Actions]) -> Tick:
        """Answer the tick. A brain that is left out gets neutral actions."""
        decisions = self.tick.decisions.items()
        complete = {brain: actions.get(brain) or neutral_actions(each) for brain, each in decisions}
        self._is_at_start = False
        self._reply(Reply(complete, self._take_unsent()))
        return self.tick

    def _launch(self) -> None:
        self._player.close()
        self.unsent = set()
        samplers = partial(_samplers, self._parameters, self._seed)
        setup = replace(self._setup, seed=self._seed % 2**31, parameters=samplers)
        self._environment: Environment = kind_of(setup.plan.env.env_path).start(setup)
        self._player.callback(self._environment.close, _EXIT_TIMEOUT_S)
        self.tick = self._receive()
        self._skip_to_decisions()
        self._is_at_start = True

    def _skip_to_decisions(self) -> None:
        while not self.tick.decisions:
            self._reply(Reply())

    def _take_unsent(self) -> dict[str, Sampler]:
        unsent = self.unsent
        self.unsent = set()
        return _samplers({name: self._parameters[name] for name in sorted(unsent)}, self._seed)

    def _check_open(self) -> None:
        if not self.close.alive:
            raise CorralError("The environment is closed.")

    def _reply(self, reply: Reply) -> None:
        self._check_open()
        with self.closing_on_error():  # An interrupted exchange cannot be taken up again.
            self._environment.reply(reply)
            self.tick = self._receive()
            if self.tick.is_first:
                raise CorralError("The Editor has started again, so its episodes are lost.")

    def _receive(self) -> Tick:
        try:
            while (tick := self._environment.poll()) is None:
                self._setup.selector.wait(_POLL_INTERVAL_S)
        except PlayerLeftError as refusal:
            raise CorralError(str(refusal) or "The Editor has left Play mode.") from None
        return tick


def _samplers(parameters: Mapping[str, SamplerSettings], seed: int) -> dict[str, Sampler]:
    samplers = {}
    for name, each in parameters.items():
        own_seed = each.sampler_parameters.seed
        chosen_seed = derive_seed(seed, name) if own_seed == -1 else own_seed
        samplers[name] = Sampler(each.sampler_type, each.values, chosen_seed)
    return samplers


def _show_notice(notice: Notice) -> None:
    """Not through `logging`, which by default would hide that Play must be pressed."""
    sys.stderr.write(f"{printable(notice.text)}\n")


def neutral_actions(entries: AgentSteps) -> Actions:
    """Return zeros, and each branch's first allowed choice."""
    spec = entries.spec.actions
    continuous = np.zeros((len(entries), spec.continuous_size), np.float32)
    return Actions(continuous, first_allowed_actions(entries.action_mask, spec).copy())
