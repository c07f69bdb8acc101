"""Conversion of a worker's messages to the learner between `core.protocol` and `learner.proto`.

Decoding also validates, because the learner does not trust a worker's data.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np

from trainer_service.core.errors import ProtocolError
from trainer_service.core.fragment import Fragment, check_fragment
from trainer_service.core.protocol import (
    Aggregation,
    Brain,
    Contestant,
    Delivery,
    Episode,
    EpisodeCounts,
    Farewell,
    Game,
    Hello,
    Notice,
    PlayerPulse,
    PlayerStat,
    Pulse,
    Report,
)
from trainer_service.core.specs import BehaviorSpec
from trainer_service.messages.generated import learner_pb2 as pb
from trainer_service.messages.specs import decode_spec, encode_spec

MAX_PLAYERS = 4096
_MAX_NAME = 255
_MAX_TEXT = 1 << 15
# These limits leave room for sums of many counts and returns to fit their fields.
_MAX_COUNT = 1 << 48
_MAX_RETURN = 1e30


def encode_request(body: Hello | Report) -> pb.RolloutRequest:
    if isinstance(body, Hello):
        return pb.RolloutRequest(hello=pb.Hello(**asdict(body)))
    request = pb.RolloutRequest(
        report=pb.Report(
            behaviors=map(encode_spec, body.behaviors),
            stats=(pb.PlayerStat(**stat._asdict()) for stat in body.stats),
            notices=(pb.Notice(**notice._asdict()) for notice in body.notices),
            farewell=pb.Farewell(error=body.farewell.error) if body.farewell else None,
            pulse=_encode_pulse(body.pulse) if body.pulse else None,
            wants_checkpoint=body.wants_checkpoint,
            brains=(brain._asdict() for brain in body.brains),
            stats_lesson=body.stats_lesson,
            logs=body.logs,
        )
    )
    for delivery in body.deliveries:
        _add_delivery(request.report, delivery)
    return request


def _add_delivery(report: pb.Report, delivery: Delivery) -> None:
    """Fill a delivery in place, because protobuf copies a message that a constructor is given."""
    message = report.deliveries.add(
        behavior=delivery.behavior,
        decisions=delivery.decisions,
        episodes=map(_encode_episode, delivery.episodes),
        invalid_decisions=delivery.invalid_decisions,
        opponent_decisions=delivery.opponent_decisions,
        games=map(_encode_game, delivery.games),
    )
    for player, counts in delivery.episode_counts.items():
        message.episode_counts[player].CopyFrom(pb.EpisodeCounts(**counts._asdict()))
    if delivery.fragment is not None:
        rows, memory_size = delivery.fragment.memory.shape
        message.fragment.rows = rows
        message.fragment.memory_size = memory_size
        for name, column in delivery.fragment.columns().items():
            message.fragment.columns[name] = column.tobytes()


def _encode_game(game: Game) -> pb.Game:
    opponents = (each._asdict() for each in game.opponents)
    return pb.Game(result=game.result, opponents=opponents, team=game.team, margin=game.margin)


def _encode_episode(episode: Episode) -> pb.Episode:
    fields = episode._asdict()
    del fields["stats"]
    return pb.Episode(**fields)


class RequestDecoder:
    """Decodes one stream's requests, and keeps the specs that the stream has announced."""

    def __init__(self) -> None:
        self._specs: dict[str, BehaviorSpec] = {}

    @staticmethod
    def hello(request: pb.RolloutRequest) -> Hello:
        """Decode the first request.

        Raises:
            ProtocolError: The request is not a hello, or exceeds a limit.
        """
        if not request.HasField("hello"):
            raise ProtocolError("A stream must open with a hello.")
        hello = request.hello
        if len(hello.players) > MAX_PLAYERS:
            raise ProtocolError(f"A worker may host up to {MAX_PLAYERS:,} players.")
        _check_counts(hello.decisions.values())
        return Hello(
            tuple(hello.players),
            hello.name[:_MAX_NAME],
            hello.host[:_MAX_NAME],
            hello.is_essential,
            hello.protocol_version,
            hello.instance[:_MAX_NAME],
            hello.run_id,
            dict(hello.decisions),
            hello.build[:_MAX_NAME],
        )

    def report(self, request: pb.RolloutRequest) -> Report:
        """Decode any later request.

        Raises:
            ProtocolError: The request is not a valid report for the announced behaviours.
        """
        if not request.HasField("report"):
            raise ProtocolError("After its hello, a stream carries only reports.")
        report = request.report
        behaviors = tuple(map(decode_spec, report.behaviors))
        self._specs |= {spec.name: spec for spec in behaviors}
        _check_announced((each.behavior for each in report.deliveries), self._specs)
        _check_announced((each.behavior for each in report.brains), self._specs)
        return Report(
            behaviors,
            tuple(_decode_delivery(delivery, self._specs) for delivery in report.deliveries),
            tuple(map(_decode_stat, report.stats)),
            tuple(Notice(notice.text[:_MAX_TEXT], notice.is_warning) for notice in report.notices),
            Farewell(report.farewell.error[:_MAX_TEXT]) if report.HasField("farewell") else None,
            _decode_pulse(report.pulse) if report.HasField("pulse") else None,
            report.wants_checkpoint,
            tuple(Brain(brain.behavior, brain.team) for brain in report.brains),
            report.stats_lesson,
            {player: text[-_MAX_TEXT:] for player, text in report.logs.items()},
        )


def _check_announced(behaviors: Iterable[str], specs: Mapping[str, BehaviorSpec]) -> None:
    for name in behaviors:
        if name not in specs:
            raise ProtocolError(f"The behavior {name!r} was never announced.")


def _decode_delivery(delivery: pb.Delivery, specs: Mapping[str, BehaviorSpec]) -> Delivery:
    fragment = None
    if delivery.HasField("fragment"):
        fragment = _decode_fragment(delivery.fragment, specs[delivery.behavior])
        if fragment.decisions != delivery.decisions:
            raise ProtocolError("A delivery's count of decisions differs from its fragment's.")
    opponents = delivery.opponent_decisions
    _check_counts((delivery.decisions, delivery.invalid_decisions, *opponents.values()))
    counts = {
        player: EpisodeCounts(each.begun, each.cut)
        for player, each in delivery.episode_counts.items()
    }
    if len(counts) > MAX_PLAYERS:
        raise ProtocolError(f"A worker may host up to {MAX_PLAYERS:,} players.")
    return Delivery(
        delivery.behavior,
        delivery.decisions,
        fragment,
        tuple(map(_decode_episode, delivery.episodes)),
        delivery.invalid_decisions,
        dict(opponents),
        tuple(map(_decode_game, delivery.games)),
        counts,
    )


def _decode_episode(episode: pb.Episode) -> Episode:
    is_usable = abs(episode.reward) + abs(episode.group_reward) < _MAX_RETURN  # False for NaN.
    if not is_usable:
        raise ProtocolError("An episode's reward is not a usable number.")
    group_reward = episode.group_reward if episode.HasField("group_reward") else None
    number = episode.number if episode.HasField("number") else None
    return Episode(
        episode.reward,
        episode.decisions,
        episode.lesson,
        group_reward,
        episode.is_unfinished,
        episode.player,
        number,
    )


def _decode_game(game: pb.Game) -> Game:
    if not 0 <= game.result <= 1:
        raise ProtocolError("A game's result must be from 0 to 1.")
    if not abs(game.margin) < _MAX_RETURN:
        raise ProtocolError("A game's margin is not a usable number.")
    result = game.result if game.HasField("result") else None
    opponents = tuple(Contestant(each.behavior, each.snapshot) for each in game.opponents)
    return Game(result, opponents, game.team, game.margin)


def _check_counts(counts: Iterable[int]) -> None:
    if max(counts, default=0) > _MAX_COUNT:
        raise ProtocolError("A count of decisions is impossibly large.")


def _decode_fragment(fragment: pb.Fragment, spec: BehaviorSpec) -> Fragment:
    if fragment.rows != len(fragment.columns.get("kind", b"")):
        raise ProtocolError(f"The column kind does not have {fragment.rows} rows.")
    columns = {}
    for name, column in Fragment.layout(spec, fragment.memory_size).items():
        data = fragment.columns.get(name, b"")
        shape = (fragment.rows, *column.shape)
        if len(data) != math.prod(shape) * np.dtype(column.dtype).itemsize:
            raise ProtocolError(
                f"The column {name} has {len(data)} bytes, which does not fit the shape {shape}."
            )
        columns[name] = np.frombuffer(data, column.dtype).reshape(shape)
    decoded = Fragment.from_columns(columns)
    check_fragment(decoded, spec)
    return decoded


def _decode_stat(stat: pb.PlayerStat) -> PlayerStat:
    if stat.aggregation > max(Aggregation):
        raise ProtocolError(f"The statistic {stat.key!r} has an unknown aggregation.")
    return PlayerStat(stat.key[:_MAX_NAME], stat.value, Aggregation(stat.aggregation))


def _encode_pulse(pulse: Pulse) -> pb.Pulse:
    fields = pulse._asdict()
    fields["players"] = [player._asdict() for player in pulse.players]
    return pb.Pulse(**fields)


def _decode_pulse(pulse: pb.Pulse) -> Pulse:
    seconds = pulse.environment_s, pulse.inference_s, pulse.waiting_s
    if not math.isfinite(sum(seconds) + sum(p.silent_s for p in pulse.players)):
        raise ProtocolError("The times in a worker's heartbeat must be finite.")
    players = (
        PlayerPulse(p.number, p.connected, p.steps, p.restarts, p.silent_s) for p in pulse.players
    )
    return Pulse(*seconds, tuple(players))
