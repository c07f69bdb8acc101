"""One Unity player, launched or in the Editor: its handshake, its ticks and its health."""

import time
from dataclasses import replace
from typing import NoReturn

from typing_extensions import override

from trainer_service.config.run import EnvSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.output.logs import Throttle
from trainer_service.core.protocol import Engine, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Reply, Tick
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import STATUS_CLOSING, STATUS_OK, UnityCodec, closing_message
from trainer_service.transport.endpoints import AddressUnavailableError
from workers.envs.environment import (
    Environment,
    PlayerLeftError,
    PlayerLostError,
    PlayerMemoryError,
    PlayerSetup,
)
from workers.envs.supervision import SilenceTimer
from workers.envs.unity.channels import SideChannels
from workers.envs.unity.executable import find_executable
from workers.envs.unity.listener import Call, Connection, Listener, open_port
from workers.envs.unity.process import PlayerProcess, proxy_advice
from workers.plan import PlayerPlan

EDITOR_PORT = 5004
_ANY_PORT = 0
_CHECK_PROCESS_AFTER_S = 0.1  # of silence. Polling the process sooner would slow the loop.
_EDITOR_SILENCE_S = 5.0
_RECONNECT_S = 1.0  # how long a player whose connection has ended may take to call on a new one
_MEMORY_CHECK_INTERVAL_S = 1.0
_EXIT_POLL_INTERVAL_S = 0.01
_EDITOR_IS_SILENT = (
    "The Editor has gone quiet. If it is paused or at a breakpoint, corral goes on when it does."
)
_EARLY_EXIT_ADVICE = (
    " Likely causes: the build is for another system or processor; its _Data folder or its "
    "libraries were not copied with it; there is no display, and --no-graphics is missing."
)
_NO_CONTACT_ADVICE = (
    " Likely causes: its first scene has no agent whose Behavior Type is Default; it waits at a "
    "menu or a dialog; it needs a longer --timeout-wait to load."
)


def check_unity(plan: PlayerPlan) -> None:
    """Raise `CorralError` unless the build and side channels exist and the ports are free."""
    env = plan.env
    for name in env.side_channels:
        plugins.SIDE_CHANNELS.load(name)
    if env.env_path is not None:
        find_executable(env.env_path, plan.working_dir)
    for number in env.player_numbers:
        port = _port(env, number)
        if port == _ANY_PORT:
            continue
        try:
            for listening in open_port(port):
                listening.close()
        except AddressUnavailableError as error:
            fix = "Leave out --base-port to get free ports."
            if env.env_path is None:
                fix = "Is another trainer or worker waiting for the Editor?"
            raise CorralError(f"{error} {fix}") from None


def _port(env: EnvSettings, number: int) -> int:
    if env.env_path is None:
        return (env.base_port or EDITOR_PORT) + number
    return _ANY_PORT if env.base_port is None else env.base_port + number


class UnityEnvironment(Environment):
    """Listens for a player, and launches the player if there is a build."""

    def __init__(self, setup: PlayerSetup) -> None:
        """Listen before launching, because a player whose first call fails never calls again."""
        self._setup = setup
        self._handshakes = 0
        self._refusal_throttle = Throttle()
        self._codec = UnityCodec()
        self._silence = SilenceTimer()
        self._memory_checked_s = time.monotonic()
        self._has_ticked = False  # since the last handshake
        self._is_playing = False  # from a tick until the player leaves or is refused
        self._has_been_answered = False
        self._is_call_due = False
        self._channels = SideChannels({}, setup.number)
        self._connection: Connection | None = None  # the one that made the handshake
        port = _port(setup.plan.env, setup.number)
        self._listener = Listener(port, setup.selector, self._validate)
        self._process: PlayerProcess | None = None
        if setup.plan.env.env_path is None:
            self._ask_user_to_play()
        else:
            try:
                self._process = PlayerProcess(setup.plan, setup.number, self._listener.port)
            except Exception:
                self._listener.close()
                raise

    @override
    def poll(self) -> Tick | None:
        self._check_memory()
        call = self._listener.pending_call()
        if call is None:
            if self._process is None:
                self._check_editor()
            else:
                self._check_process(self._process)
            return None
        try:
            return self._handle_call(call)
        except PlayerLostError:
            raise
        except CorralError as error:
            if self._connection in (None, call.connection):
                self.refuse(error)
            self._listener.answer(error)  # The call is not from our player.
            if self._refusal_throttle.is_due():
                text = f"A call to port {self._listener.port} was refused. {error}"
                self._setup.notify(Notice(text, is_warning=True))
            return None

    @override
    def reply(self, reply: Reply) -> None:
        self._answer(reply)
        # Time only from a reply to the next call, so that waiting for the learner does not count.
        self._silence.reset()
        self._is_call_due = True
        self._has_been_answered = True

    @override
    def refuse(self, reason: CorralError) -> NoReturn:
        self._listener.answer(reason)
        self._end_play()
        if self._process is None:
            raise PlayerLeftError(f"Player {self._setup.number} was refused. {reason}")
        if not self._has_been_answered:
            raise PlayerLostError(str(reason))
        raise self._lost_error("sent a message that was refused", f" {reason}")

    @override
    def trim_logs(self) -> None:
        if self._process is not None:
            self._process.trim_logs()

    @override
    def request_stop(self) -> None:
        self._listener.request_stop()

    @override
    def close(self, timeout_s: float) -> None:
        self.request_stop()
        if self._process is None:
            # The Editor can be told to stop only in the answer to a call.
            timeout_s = min(timeout_s, _EDITOR_SILENCE_S) if self._is_call_due else 0.0
        elif not self._handshakes:  # A build that has never called cannot be asked to quit.
            timeout_s = 0.0
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s and not self._has_exited():
            self._setup.selector.wait(_EXIT_POLL_INTERVAL_S)
        self.kill()
        if self._process is not None:
            self._process.wait()

    @override
    def kill(self) -> bool:
        self._listener.close()
        return self._process is None or self._process.kill()

    def _ask_user_to_play(self) -> None:
        port = self._listener.port
        if port == EDITOR_PORT:
            action = "Press Play in the Unity Editor"
        else:
            action = f"Start a player with --mlagents-port {port}"
        advice = proxy_advice(self._setup.plan.environ)
        self._setup.notify(Notice(f"Listening on port {port}. {action}.{advice}"))

    def _end_play(self) -> None:
        self._is_playing = False
        self._is_call_due = False

    def _answer(self, reply: Reply, engine: Engine | None = None) -> None:
        message = self._codec.encode(reply, engine)
        if self._channels:
            message.input.step.side_channel += self._channels.outgoing()
        self._listener.answer(message)

    def _has_exited(self) -> bool:
        if self._process is None:
            return self._listener.has_sent_quit
        return self._process.exit_reason() is not None

    def _validate(self, call: Call) -> None:
        """Refuse a call that cannot have come from our player, without disturbing the player."""
        request = call.request
        peer = self._connection
        is_foreign = peer is not None and peer is not call.connection and not peer.is_closed
        if request.header.status not in (STATUS_OK, STATUS_CLOSING):
            raise ProtocolError("This is not a message of Unity ML-Agents.")
        # An Editor may be opened again before its old connection is seen to end.
        is_reopened_editor = self._process is None and _is_handshake(request)
        if is_foreign and not is_reopened_editor:
            raise ProtocolError("This port belongs to another player.")
        # Any player may renew a connection that has ended.
        is_expected = self._is_call_due or self.is_silent
        if call.connection != self._connection and not (_is_handshake(request) or is_expected):
            raise ProtocolError("A player must first introduce itself.")

    def _handle_call(self, call: Call) -> Tick | None:
        request = call.request
        if request.header.status == STATUS_CLOSING:
            self._listener.answer(closing_message())
            self._end_play()
            if self._process is None:
                raise PlayerLeftError
            raise self._lost_error("quit")
        if _is_handshake(request):
            self._answer_handshake(call)
            return None
        if request.HasField("output"):
            return self._read_tick(call)
        if self._has_ticked:
            raise ProtocolError("The message is empty.")
        # After the handshake, Unity sends an empty message to ask for its first command.
        first_reply = Reply(parameters=self._setup.parameters(), reset=True)
        self._answer(first_reply, self._setup.engine)
        self._silence.reset()
        return None

    def _answer_handshake(self, call: Call) -> None:
        """Begin a Play. Each further Play of the Editor gets another seed."""
        setup = self._setup
        seed = derive_seed(setup.seed, self._handshakes) if self._handshakes else setup.seed
        codec = UnityCodec()
        greeting = codec.answer_handshake(call.request, seed, setup.engine)
        self._codec = codec
        self._connection = call.connection
        self._channels = SideChannels(setup.plan.env.side_channels, setup.number, setup.channels)
        self._handshakes += 1
        self._has_ticked = False
        self._listener.answer(greeting)

    def _read_tick(self, call: Call) -> Tick:
        tick = self._codec.decode(call.request)
        self.is_silent = False
        self._connection = call.connection
        self._is_playing = True
        self._is_call_due = False
        if self._channels:
            channel_stats = self._channels.receive(call.request.output.step.side_channel)
            tick = replace(tick, stats=[*tick.stats, *channel_stats])
        if not self._has_ticked:
            self._has_ticked = True
            tick = replace(tick, is_first=True)
        return tick

    def _check_memory(self) -> None:
        limit = self._setup.plan.env.max_player_memory
        if not (limit and self._process and self._has_been_answered):
            return
        if time.monotonic() - self._memory_checked_s < _MEMORY_CHECK_INTERVAL_S:
            return
        self._memory_checked_s = time.monotonic()
        used = self._process.memory_bytes()
        if used > limit:
            raise PlayerMemoryError(
                f"Player {self._setup.number} has grown to {used / 1e6:,.0f} MB, past "
                f"--max-player-memory of {limit / 1e6:,.0f} MB."
            )

    def _check_editor(self) -> None:
        """There is no timeout: the user may take any time to press Play, or pause at a breakpoint.

        A paused Editor keeps its connection, and the system closes that of a killed Editor.
        """
        silent_s = self._silence.seconds()
        is_disconnected = self._connection is not None and self._connection.is_closed
        if self._is_playing and is_disconnected and silent_s > _RECONNECT_S:
            self._end_play()
            self.is_silent = True  # If the player is alive after all, its next call is accepted.
            text = (
                f"Player {self._setup.number} has disconnected without leaving Play mode, so it "
                "has probably crashed."
            )
            if self._setup.survives_crashes:
                raise PlayerLeftError(text)
            raise PlayerLostError(text)
        if self._is_call_due and silent_s > _EDITOR_SILENCE_S:
            self._is_call_due = False
            self.is_silent = True
            self._setup.notify(Notice(_EDITOR_IS_SILENT))

    def _check_process(self, process: PlayerProcess) -> None:
        silent_s = self._silence.seconds()
        if silent_s > _CHECK_PROCESS_AFTER_S:
            exit_reason = process.exit_reason()
            if exit_reason:
                advice = "" if self._has_ticked else _EARLY_EXIT_ADVICE
                raise self._lost_error(exit_reason, advice)
        timeout_s = self._setup.plan.env.timeout_wait
        if silent_s > timeout_s:
            advice = "" if self._has_ticked else _NO_CONTACT_ADVICE
            raise self._lost_error(f"sent nothing for {timeout_s:g} s (--timeout-wait)", advice)

    def _lost_error(self, how: str, advice: str = "") -> PlayerLostError:
        assert self._process is not None
        when = "" if self._has_ticked else " before its first step"
        number = self._setup.number
        return PlayerLostError(f"Player {number} {how}{when}.{advice}{self._process.log_tail()}")


def _is_handshake(request: Message) -> bool:
    return bool(request.output.introduction.communication_version)
