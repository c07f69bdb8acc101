"""One Unity player, launched or in the Editor: its handshake, its ticks and its health."""

import time
from dataclasses import replace

from typing_extensions import override

from trainer_service.config.run import EnvSettings
from trainer_service.core.conversation import Notice
from trainer_service.core.errors import CorralError
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Reply, Tick
from trainer_service.messages.unity import CARRY_ON, UnityCodec, closing_message
from trainer_service.transport.endpoints import AddressUnavailableError
from workers.envs.environment import Environment, PlayerLeftError, PlayerLostError, Setup
from workers.envs.unity.executable import find_executable
from workers.envs.unity.listener import Listener
from workers.envs.unity.process import PlayerProcess
from workers.plan import PlayerPlan

EDITOR_PORT = 5004
_SUSPICIOUS_SILENCE_S = 0.1  # Until then, asking after the process would only slow the loop.
_EDITOR_SILENCE_S = 5.0
_EDITOR_IS_SILENT = (
    "The Editor has gone quiet. If it is paused, it is waited for. If it crashed, open it and "
    "press Play to go on."
)


def check_unity(plan: PlayerPlan) -> None:
    """Make sure that the build exists and that the players' ports are free.

    Args:
        plan: The user's wishes.
    """
    env = plan.env
    if env.env_path is not None:
        find_executable(env.env_path, plan.working_dir)
    for port in filter(None, (_port(env, number) for number in range(env.num_envs))):
        try:
            Listener(port, wake=lambda: None).close()
        except AddressUnavailableError as error:
            fix = "Leave out --base-port to get free ports."
            if env.env_path is None:
                fix = "Is another trainer or worker waiting for the Editor?"
            raise CorralError(f"{error} {fix}") from None


def _port(env: EnvSettings, number: int) -> int:
    """Choose a player's port, where 0 means any free one."""
    if env.env_path is None:
        return (env.base_port or EDITOR_PORT) + number
    return 0 if env.base_port is None else env.base_port + number


class UnityEnvironment(Environment):
    """Listens for a player, and launches it if there is a build."""

    def __init__(self, setup: Setup) -> None:
        """Listen first, because a player that finds nobody never calls again.

        Args:
            setup: Says which player this is.
        """
        self._setup, self._plays = setup, 0
        self._codec = UnityCodec()
        self._has_ticked = self._owes_a_call = False
        self._listener = Listener(_port(setup.plan.env, setup.number), setup.wake)
        self._answered_s = time.monotonic()
        self._process = None
        if setup.plan.env.env_path is None:
            port = self._listener.port
            how = f"Start a player with --mlagents-port {port}"
            if port == EDITOR_PORT:
                how = "Press Play in the Unity Editor"
            setup.notify(Notice(f"Listening on port {port}. {how}."))
        else:
            self._process = PlayerProcess(setup.plan, setup.number, self._listener.port)

    @override
    def poll(self) -> Tick | None:
        request = self._listener.request()
        if request is None:
            self._check_health()
        elif request.header.status != CARRY_ON:
            self._listener.answer(closing_message())
            self._owes_a_call = False
            raise self._lost("quit") if self._process else PlayerLeftError
        elif request.output.introduction.communication_version:
            # This may also be an Editor that crashed without a word and has been opened again.
            engine, seed = self._setup.engine, self._setup.seed
            seed = derive_seed(seed, self._plays) if self._plays else seed
            self._codec = UnityCodec(engine.uncompressed_image_order)
            self._plays, self._has_ticked = self._plays + 1, False
            self._listener.answer(self._codec.greet(request, seed, engine))
        elif not request.HasField("output"):
            first = Reply(parameters=self._setup.parameters(), reset=True)
            self._listener.answer(self._codec.encode(first, self._setup.engine))
            self._answered_s = time.monotonic()
        else:
            tick, self.is_quiet = self._codec.decode(request), False
            if not self._has_ticked:
                self._has_ticked, tick = True, replace(tick, is_first=True)
            return tick
        return None

    @override
    def reply(self, reply: Reply) -> None:
        self._listener.answer(self._codec.encode(reply))
        # The clock runs only from here to the next call, so waiting for the learner is free.
        self._answered_s, self._owes_a_call = time.monotonic(), True

    @override
    def dismiss(self) -> None:
        self._listener.dismiss()

    @override
    def close(self, patience_s: float) -> None:
        self.dismiss()
        if self._process is not None:
            self._process.end(patience_s if self._plays else 0.0)
        is_due = self._process is None and self._owes_a_call
        self._listener.close(min(patience_s, _EDITOR_SILENCE_S) if is_due else 0.0)

    def _check_health(self) -> None:
        silent_s = time.monotonic() - self._answered_s
        if self._process is None:
            # Someone may take any time to press Play, or pause at a breakpoint.
            if silent_s > _EDITOR_SILENCE_S and self._owes_a_call:
                self._owes_a_call, self.is_quiet = False, True
                self._setup.notify(Notice(_EDITOR_IS_SILENT))
            return
        if silent_s > _SUSPICIOUS_SILENCE_S and (code := self._process.exit_code()) is not None:
            raise self._lost(f"exited with code {code}")
        timeout_s = self._setup.plan.env.timeout_wait
        if silent_s > timeout_s:
            raise self._lost(f"sent nothing for {timeout_s:g} s (--timeout-wait)")

    def _lost(self, how: str) -> PlayerLostError:
        assert self._process is not None
        advice = ""
        if not self._has_ticked:
            how += " before its first step"
            advice = (
                " Check that the build runs on this machine (with no display it needs "
                "--no-graphics), and that its scene has agents whose Behavior Type is Default."
            )
        number = self._setup.number
        return PlayerLostError(f"Player {number} {how}.{advice}{self._process.last_words()}")
