"""Conversion of the learner's messages to a worker between `core.protocol` and `learner.proto`."""

from trainer_service.core.protocol import (
    ActingGraph,
    Assignment,
    Engine,
    LearnerMessage,
    Lesson,
    Lineup,
    Opponents,
    OutsideModel,
    Sampler,
    Weights,
    Welcome,
)
from trainer_service.messages.generated import learner_pb2 as pb
from trainer_service.messages.specs import decode_image_order, decode_spec, encode_spec


def encode_response(message: LearnerMessage) -> pb.RolloutResponse:
    response = pb.RolloutResponse(
        assignments={name: _encode_assignment(a) for name, a in message.assignments.items()},
        weights={name: pb.Weights(**w._asdict()) for name, w in message.weights.items()},
        acknowledged=message.acknowledged,
        stop=message.stop,
        log_requests=message.log_requests,
    )
    if message.paused is not None:
        response.paused = message.paused
    if message.welcome:
        response.welcome.CopyFrom(_encode_welcome(message.welcome))
    if message.lineup:
        response.lineup.CopyFrom(_encode_lineup(message.lineup))
    if message.lesson:
        response.lesson.CopyFrom(_encode_lesson(message.lesson))
    return response


def decode_response(response: pb.RolloutResponse) -> LearnerMessage:
    return LearnerMessage(
        welcome=_decode_welcome(response.welcome) if response.HasField("welcome") else None,
        lesson=_decode_lesson(response.lesson) if response.HasField("lesson") else None,
        assignments={name: _decode_assignment(a) for name, a in response.assignments.items()},
        weights={name: Weights(w.version, w.safetensors) for name, w in response.weights.items()},
        acknowledged=dict(response.acknowledged),
        stop=response.stop,
        log_requests=frozenset(response.log_requests),
        paused=response.paused if response.HasField("paused") else None,
        lineup=_decode_lineup(response.lineup) if response.HasField("lineup") else None,
    )


def _encode_assignment(assignment: Assignment) -> pb.Assignment:
    graph = assignment.acting_graph
    return pb.Assignment(
        network_json=assignment.network_json,
        acting_graph=pb.ActingGraph(**graph._asdict()) if graph else None,
        memory_size=assignment.memory_size,
        training=assignment.training,
        window_steps=assignment.window_steps,
        spec=encode_spec(assignment.spec) if assignment.spec else None,
        send_interval_s=assignment.send_interval_s,
    )


def _decode_assignment(assignment: pb.Assignment) -> Assignment:
    graph = ActingGraph(assignment.acting_graph.model, tuple(assignment.acting_graph.weight_names))
    return Assignment(
        assignment.network_json,
        graph if assignment.HasField("acting_graph") else None,
        assignment.memory_size,
        assignment.training,
        assignment.window_steps,
        decode_spec(assignment.spec) if assignment.HasField("spec") else None,
        assignment.send_interval_s,
    )


def _encode_welcome(welcome: Welcome) -> pb.Welcome:
    return pb.Welcome(
        seeds=welcome.seeds,
        engine=pb.Engine(**welcome.engine._asdict()),
        lockstep=welcome.lockstep,
        run_id=welcome.run_id,
    )


def _decode_welcome(welcome: pb.Welcome) -> Welcome:
    engine = Engine(*(getattr(welcome.engine, name) for name in Engine._fields))
    order = decode_image_order(welcome.engine.uncompressed_image_order)
    engine = engine._replace(uncompressed_image_order=order)
    return Welcome(tuple(welcome.seeds), engine, welcome.lockstep, welcome.run_id)


def _encode_lesson(lesson: Lesson) -> pb.Lesson:
    parameters = {name: pb.Sampler(**each._asdict()) for name, each in lesson.parameters.items()}
    return pb.Lesson(serial=lesson.serial, parameters=parameters, reset_serial=lesson.reset_serial)


def _decode_lesson(lesson: pb.Lesson) -> Lesson:
    parameters = {
        name: Sampler(sampler.kind, tuple(sampler.values), sampler.seed)
        for name, sampler in lesson.parameters.items()
    }
    return Lesson(lesson.serial, parameters, lesson.reset_serial)


def _encode_lineup(lineup: Lineup) -> pb.Lineup:
    opponents = {
        name: pb.Opponents(
            by_player=each.by_player,
            weights=each.weights,
            models={key: pb.OutsideModel(**model._asdict()) for key, model in each.models.items()},
            is_frozen=each.is_frozen,
        )
        for name, each in lineup.opponents.items()
    }
    return pb.Lineup(
        learning_team=lineup.learning_team,
        opponents=opponents,
        all_teams_learn=lineup.all_teams_learn,
    )


def _decode_lineup(lineup: pb.Lineup) -> Lineup:
    opponents = {
        name: Opponents(
            dict(each.by_player),
            dict(each.weights),
            {key: OutsideModel(model.name, model.onnx) for key, model in each.models.items()},
            each.is_frozen,
        )
        for name, each in lineup.opponents.items()
    }
    return Lineup(lineup.learning_team, opponents, lineup.all_teams_learn)
