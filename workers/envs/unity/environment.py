"""One Unity player, launched or in the Editor: its handshake, its ticks and its health."""

import time
from dataclasses import replace
from typing import NoReturn

from typing_extensions import override

from trainer_service.config.run import EnvSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.logs import Throttle
from trainer_service.core.protocol import Engine, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Reply, Tick
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import CARRY_ON, CLOSING, UnityCodec, closing_message
from trainer_service.transport.endpoints import AddressUnavailableError
from workers.envs.environment import (
    Environment,
    PlayerLeftError,
    PlayerLostError,
    PlayerMemoryError,
    Setup,
)
from workers.envs.silence import SilenceTimer
from workers.envs.unity import proxy
from workers.envs.unity.channels import Channels
from workers.envs.unity.executable import find_executable
from workers.envs.unity.listener import Call, Listener, Peer, open_port
from workers.envs.unity.process import PlayerProcess
from workers.plan import PlayerPlan

EDITOR_PORT = 5004
_SUSPICIOUS_SILENCE_S = 0.1  # Until then, asking after the process would only slow the loop.
_EDITOR_SILENCE_S = 5.0
_WEIGH_EVERY_S = 1.0
_GLANCE_S = 0.01
_EDITOR_IS_SILENT = (
    "The Editor has gone quiet. If it is paused, it is waited for. If it crashed, open it and "
    "press Play to go on."
)
_WHY_IT_DIED = (
    " Likely causes: the build is for another system or processor; its _Data folder or its "
    "libraries were not copied with it; there is no display, and --no-graphics is missing."
)
_WHY_IT_IS_SILENT = (
    " Likely causes: its first scene has no agent whose Behavior Type is Default; it waits at a "
    "menu or a dialog; it needs a longer --timeout-wait to load."
)


def check_unity(plan: PlayerPlan) -> None:
    """Make sure that the build exists and that the players' ports are free.

    Args:
        plan: The user's wishes.
    """
    env = plan.env
    for name in env.side_channels:
        plugins.SIDE_CHANNELS.load(name)
    if env.env_path is not None:
        find_executable(env.env_path, plan.working_dir)
    for port in filter(None, (_port(env, number) for number in range(env.num_envs))):
        try:
            for each in open_port(port):
                each.close()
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
        self._setup, self._plays, self._refusals = setup, 0, Throttle()
        self._codec, self._silence, self._weighed_s = UnityCodec(), SilenceTimer(), time.monotonic()
        self._has_ticked = self._has_been_answered = self._owes_a_call = False
        self._channels = Channels({}, setup.number)
        self._peer: Peer | None = None  # whoever shook hands
        self._listener = Listener(_port(setup.plan.env, setup.number), setup.doorbell, self._vet)
        self._process = None
        if setup.plan.env.env_path is None:
            port = self._listener.port
            how = f"Start a player with --mlagents-port {port}"
            if port == EDITOR_PORT:
                how = "Press Play in the Unity Editor"
            advice = proxy.advice_for_editor(setup.plan.environ)
            setup.notify(Notice(f"Listening on port {port}. {how}.{advice}"))
        else:
            try:
                self._process = PlayerProcess(setup.plan, setup.number, self._listener.port)
            except Exception:
                self._listener.close()
                raise

    @override
    def poll(self) -> Tick | None:
        self._check_memory()
        if (call := self._listener.call()) is None:
            self._check_silence()
            return None
        try:
            return self._take(call)
        except PlayerLostError:
            raise
        except CorralError as error:
            if self._peer in (None, call.peer):
                self.refuse(error)
            self._listener.answer(error)  # It is not from the player that we know.
            if self._refusals.is_due():
                text = f"A call to port {self._listener.port} was refused. {error}"
                self._setup.notify(Notice(text, is_warning=True))
            return None

    @override
    def reply(self, reply: Reply) -> None:
        self._answer(reply)
        # The clock runs only from here to the next call, so waiting for the learner is free.
        self._silence.reset()
        self._owes_a_call = self._has_been_answered = True

    @override
    def refuse(self, reason: CorralError) -> NoReturn:
        self._listener.answer(reason)
        self._owes_a_call = False
        if self._process is None:
            raise PlayerLeftError(f"Player {self._setup.number} was refused. {reason}")
        if not self._has_been_answered:
            raise PlayerLostError(str(reason))
        raise self._lost("sent a message that was refused", f" {reason}")

    @override
    def tidy(self) -> None:
        if self._process is not None:
            self._process.trim_logs()

    @override
    def dismiss(self) -> None:
        self._listener.dismiss()

    @override
    def close(self, patience_s: float) -> None:
        self.dismiss()
        if self._process is None:
            patience_s = min(patience_s, _EDITOR_SILENCE_S) * self._owes_a_call
        deadline_s = time.monotonic() + patience_s * bool(self._plays)
        while time.monotonic() < deadline_s and not self._has_left():
            self._setup.doorbell.wait(_GLANCE_S)
        self.kill()
        if self._process is not None:
            self._process.wait()

    @override
    def kill(self) -> bool:
        self._listener.close()
        return self._process is None or self._process.kill()

    def _answer(self, reply: Reply, engine: Engine | None = None) -> None:
        message = self._codec.encode(reply, engine)
        if self._channels:
            message.input.step.side_channel += self._channels.outgoing()
        self._listener.answer(message)

    def _has_left(self) -> bool:
        return bool(self._process.fate() if self._process else self._listener.has_dismissed)

    def _vet(self, call: Call) -> None:
        """Turn away, without troubling the player, what cannot have come from it."""
        request, known = call.request, self._peer
        is_stranger = known is not None and known is not call.peer and not known.is_closed
        if request.header.status not in (CARRY_ON, CLOSING):
            raise ProtocolError("This is not a message of Unity ML-Agents.")
        # An Editor may be opened again before its old connection is seen to end.
        if is_stranger and not (self._process is None and _is_handshake(request)):
            raise ProtocolError("This port belongs to another player.")
        # Any player may renew a connection that has ended.
        is_expected = self._owes_a_call or self.is_quiet
        if call.peer != self._peer and not (_is_handshake(request) or is_expected):
            raise ProtocolError("A player must first introduce itself.")

    def _take(self, call: Call) -> Tick | None:
        request = call.request
        if request.header.status == CLOSING:
            self._listener.answer(closing_message())
            self._owes_a_call = False
            raise self._lost("quit") if self._process else PlayerLeftError
        if _is_handshake(request):
            # This may also be an Editor that crashed without a word and has been opened again.
            engine, seed = self._setup.engine, self._setup.seed
            seed = derive_seed(seed, self._plays) if self._plays else seed
            codec = UnityCodec()
            greeting = codec.greet(request, seed, engine)
            self._codec, self._peer = codec, call.peer
            self._channels = Channels(self._setup.plan.env.side_channels, self._setup.number)
            self._plays, self._has_ticked = self._plays + 1, False
            self._listener.answer(greeting)
        elif request.HasField("output"):
            tick, self.is_quiet = self._codec.decode(request), False
            self._peer, self._owes_a_call = call.peer, False
            if self._channels:
                heard = self._channels.receive(request.output.step.side_channel)
                tick = replace(tick, stats=[*tick.stats, *heard])
            if not self._has_ticked:
                self._has_ticked, tick = True, replace(tick, is_first=True)
            return tick
        elif self._has_ticked:
            raise ProtocolError("The message is empty.")
        else:
            first = Reply(parameters=self._setup.parameters(), reset=True)
            self._answer(first, self._setup.engine)
            self._silence.reset()
        return None

    def _check_memory(self) -> None:
        limit = self._setup.plan.env.max_player_memory
        if not (limit and self._process and self._has_been_answered):
            return
        if time.monotonic() - self._weighed_s < _WEIGH_EVERY_S:
            return
        self._weighed_s = time.monotonic()
        if (used := self._process.memory_bytes()) > limit:
            raise PlayerMemoryError(
                f"Player {self._setup.number} has grown to {used / 1e6:,.0f} MB, past "
                f"--max-player-memory of {limit / 1e6:,.0f} MB."
            )

    def _check_silence(self) -> None:
        silent_s = self._silence.seconds()
        if self._process is None:
            # Someone may take any time to press Play, or pause at a breakpoint.
            if silent_s > _EDITOR_SILENCE_S and self._owes_a_call:
                self._owes_a_call, self.is_quiet = False, True
                self._setup.notify(Notice(_EDITOR_IS_SILENT))
            return
        if silent_s > _SUSPICIOUS_SILENCE_S and (fate := self._process.fate()):
            raise self._lost(fate, _WHY_IT_DIED * (not self._has_ticked))
        timeout_s = self._setup.plan.env.timeout_wait
        if silent_s > timeout_s:
            how = f"sent nothing for {timeout_s:g} s (--timeout-wait)"
            raise self._lost(how, _WHY_IT_IS_SILENT * (not self._has_ticked))

    def _lost(self, how: str, advice: str = "") -> PlayerLostError:
        assert self._process is not None
        when = "" if self._has_ticked else " before its first step"
        number = self._setup.number
        return PlayerLostError(f"Player {number} {how}{when}.{advice}{self._process.last_words()}")


def _is_handshake(request: Message) -> bool:
    return bool(request.output.introduction.communication_version)
