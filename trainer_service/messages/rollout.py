"""The worker's stream: `core.conversation` to and from `learner.proto`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np

from trainer_service.core.conversation import (
    ActingGraph,
    Aggregation,
    Assignment,
    Delivery,
    Engine,
    Episode,
    Farewell,
    Hello,
    Lesson,
    Notice,
    Orders,
    PlayerPulse,
    PlayerStat,
    Pulse,
    Report,
    Sampler,
    Weights,
    Welcome,
)
from trainer_service.core.errors import ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.validity import check_fragment
from trainer_service.messages.generated import learner_pb2 as pb

MAX_PLAYERS = 4096
_MAX_NAME, _MAX_TEXT = 255, 1 << 15
_MAX_COUNT, _MAX_RETURN = 1 << 48, 1e30  # Sums of many must still fit their fields.


def encode_request(body: Hello | Report) -> pb.RolloutRequest:
    """Encode something that a worker says.

    Args:
        body: Its hello, or a later report.
    """
    if isinstance(body, Hello):
        return pb.RolloutRequest(hello=pb.Hello(**asdict(body)))
    request = pb.RolloutRequest(
        report=pb.Report(
            behaviors=map(_encode_spec, body.behaviors),
            stats=(pb.PlayerStat(**stat._asdict()) for stat in body.stats),
            notices=(pb.Notice(**notice._asdict()) for notice in body.notices),
            farewell=body.farewell and pb.Farewell(error=body.farewell.error),
            pulse=body.pulse and _encode_pulse(body.pulse),
            wants_checkpoint=body.wants_checkpoint,
        )
    )
    for delivery in body.deliveries:
        # Filled in place, because protobuf copies a message that is passed to a constructor.
        message = request.report.deliveries.add(
            behavior=delivery.behavior,
            decisions=delivery.decisions,
            episodes=(pb.Episode(**episode._asdict()) for episode in delivery.episodes),
            invalid_decisions=delivery.invalid_decisions,
        )
        if delivery.fragment is not None:
            message.fragment.rows, message.fragment.memory_size = delivery.fragment.memory.shape
            for name, column in delivery.fragment.columns().items():
                message.fragment.columns[name] = column.tobytes()
    return request


class RequestDecoder:
    """Decodes one stream's requests, remembering the behaviours that it has announced."""

    def __init__(self) -> None:
        """Start with none announced."""
        self._specs: dict[str, BehaviorSpec] = {}

    @staticmethod
    def hello(request: pb.RolloutRequest) -> Hello:
        """Decode the first request.

        Args:
            request: What the worker sent.

        Raises:
            ProtocolError: It is not a hello, or is past a limit.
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
        )

    def report(self, request: pb.RolloutRequest) -> Report:
        """Decode any later request.

        Args:
            request: What the worker sent.

        Raises:
            ProtocolError: It is not a report, or it does not fit the announced behaviours.
        """
        if not request.HasField("report"):
            raise ProtocolError("After its hello, a stream carries only reports.")
        report = request.report
        behaviors = tuple(map(_decode_spec, report.behaviors))
        self._specs |= {spec.name: spec for spec in behaviors}
        return Report(
            behaviors,
            tuple(_decode_delivery(delivery, self._specs) for delivery in report.deliveries),
            tuple(map(_decode_stat, report.stats)),
            tuple(Notice(notice.text[:_MAX_TEXT], notice.is_warning) for notice in report.notices),
            Farewell(report.farewell.error[:_MAX_TEXT]) if report.HasField("farewell") else None,
            _decode_pulse(report.pulse) if report.HasField("pulse") else None,
            report.wants_checkpoint,
        )


def encode_orders(orders: Orders) -> pb.RolloutResponse:
    """Encode what the learner says.

    Args:
        orders: Everything that is new for one worker.
    """
    response = pb.RolloutResponse(
        assignments={name: _encode_assignment(a) for name, a in orders.assignments.items()},
        weights={name: pb.Weights(**w._asdict()) for name, w in orders.weights.items()},
        acknowledged=orders.acknowledged,
        stop=orders.stop,
    )
    if orders.paused is not None:
        response.paused = orders.paused
    if welcome := orders.welcome:
        engine = pb.Engine(**welcome.engine._asdict())
        response.welcome.CopyFrom(
            pb.Welcome(
                seeds=welcome.seeds, engine=engine, lockstep=welcome.lockstep, run_id=welcome.run_id
            )
        )
    if lesson := orders.lesson:
        parameters = {key: pb.Sampler(**s._asdict()) for key, s in lesson.parameters.items()}
        response.lesson.CopyFrom(
            pb.Lesson(serial=lesson.serial, parameters=parameters, reset_serial=lesson.reset_serial)
        )
    return response


def decode_orders(response: pb.RolloutResponse) -> Orders:
    """Do the reverse of `encode_orders`.

    Args:
        response: What the learner sent.
    """
    return Orders(
        welcome=_decode_welcome(response.welcome) if response.HasField("welcome") else None,
        lesson=_decode_lesson(response.lesson) if response.HasField("lesson") else None,
        assignments={name: _decode_assignment(a) for name, a in response.assignments.items()},
        weights={name: Weights(w.version, w.safetensors) for name, w in response.weights.items()},
        acknowledged=dict(response.acknowledged),
        stop=response.stop,
        paused=response.paused if response.HasField("paused") else None,
    )


def _encode_spec(spec: BehaviorSpec) -> pb.BehaviorSpec:
    return pb.BehaviorSpec(
        name=spec.name,
        observations=(
            pb.ObservationSpec(name=s.name, shape=s.shape, is_goal=s.is_goal, is_8_bit=s.is_8_bit)
            for s in spec.observations
        ),
        continuous_size=spec.actions.continuous_size,
        branch_sizes=spec.actions.branch_sizes,
    )


def _decode_spec(spec: pb.BehaviorSpec) -> BehaviorSpec:
    return BehaviorSpec(
        spec.name,
        tuple(
            ObservationSpec(s.name, tuple(s.shape), s.is_goal, s.is_8_bit)
            for s in spec.observations
        ),
        ActionSpec(spec.continuous_size, tuple(spec.branch_sizes)),
    )


def _decode_delivery(delivery: pb.Delivery, specs: Mapping[str, BehaviorSpec]) -> Delivery:
    if delivery.behavior not in specs:
        raise ProtocolError(f"The behavior {delivery.behavior!r} was never announced.")
    fragment = None
    if delivery.HasField("fragment"):
        fragment = _decode_fragment(delivery.fragment, specs[delivery.behavior])
        if fragment.decisions != delivery.decisions:
            raise ProtocolError("A delivery's count of decisions differs from its fragment's.")
    episodes = tuple(Episode(e.reward, e.decisions, e.lesson) for e in delivery.episodes)
    if not all(abs(episode.reward) < _MAX_RETURN for episode in episodes):
        raise ProtocolError("An episode's reward is not a usable number.")
    _check_counts((delivery.decisions, delivery.invalid_decisions))
    return Delivery(
        delivery.behavior, delivery.decisions, fragment, episodes, delivery.invalid_decisions
    )


def _check_counts(counts: Iterable[int]) -> None:
    if max(counts, default=0) > _MAX_COUNT:
        raise ProtocolError("A count of decisions is impossibly large.")


def _decode_fragment(fragment: pb.Fragment, spec: BehaviorSpec) -> Fragment:
    if fragment.rows != len(fragment.columns.get("kind", b"")):
        raise ProtocolError(f"The column kind does not have {fragment.rows} rows.")
    columns = {}
    for name, column in Fragment.layout(spec, fragment.memory_size).items():
        data, shape = fragment.columns.get(name, b""), (fragment.rows, *column.shape)
        if len(data) != math.prod(shape) * np.dtype(column.dtype).itemsize:
            raise ProtocolError(
                f"The column {name} has {len(data)} bytes, which does not fit the shape {shape}."
            )
        columns[name] = np.frombuffer(data, column.dtype).reshape(shape)
    check_fragment(decoded := Fragment.from_columns(columns), spec)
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
    if not math.isfinite(sum(seconds)):
        raise ProtocolError("A pulse's times must be finite.")
    players = (PlayerPulse(p.number, p.connected, p.steps, p.restarts) for p in pulse.players)
    return Pulse(*seconds, tuple(players))


def _encode_assignment(assignment: Assignment) -> pb.Assignment:
    graph = assignment.acting_graph
    return pb.Assignment(
        network_json=assignment.network_json,
        acting_graph=graph and pb.ActingGraph(model=graph.model, weight_names=graph.weight_names),
        memory_size=assignment.memory_size,
        training=assignment.training,
        window_steps=assignment.window_steps,
    )


def _decode_assignment(assignment: pb.Assignment) -> Assignment:
    graph = ActingGraph(assignment.acting_graph.model, tuple(assignment.acting_graph.weight_names))
    return Assignment(
        assignment.network_json,
        graph if assignment.HasField("acting_graph") else None,
        assignment.memory_size,
        assignment.training,
        assignment.window_steps,
    )


def _decode_welcome(welcome: pb.Welcome) -> Welcome:
    engine = Engine(*(getattr(welcome.engine, name) for name in Engine._fields))
    return Welcome(tuple(welcome.seeds), engine, welcome.lockstep, welcome.run_id)


def _decode_lesson(lesson: pb.Lesson) -> Lesson:
    parameters = {k: Sampler(s.kind, tuple(s.values), s.seed) for k, s in lesson.parameters.items()}
    return Lesson(lesson.serial, parameters, lesson.reset_serial)
