"""The control service: `core.run_stats` to and from `control.proto`, whose names it shares."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import TypeAdapter

from trainer_service.core.run_stats import RunStats, WorkerStats
from trainer_service.messages.generated import control_pb2 as pb

_RUN, _WORKER = TypeAdapter(RunStats), TypeAdapter(WorkerStats)


def encode_stats(stats: RunStats) -> pb.GetStatsResponse:
    """Encode the answer to `GetStats`.

    Args:
        stats: The run as it stands.
    """
    fields = _RUN.dump_python(stats)
    # protobuf 5 takes a dict for any message but a map's value.
    fields["behaviors"] = {name: pb.BehaviorStats(**b) for name, b in fields["behaviors"].items()}
    fields["current_lessons"] = {
        n: pb.LessonStats(**s) for n, s in fields["current_lessons"].items()
    }
    return pb.GetStatsResponse(**fields)


def decode_stats(response: pb.GetStatsResponse) -> RunStats:
    """Do the reverse of `encode_stats`.

    Args:
        response: What the learner sent.
    """
    return _RUN.validate_python(_fields(response))


def encode_workers(workers: Sequence[WorkerStats]) -> pb.ListWorkersResponse:
    """Encode the answer to `ListWorkers`.

    Args:
        workers: Those that are connected.
    """
    return pb.ListWorkersResponse(workers=map(asdict, workers))


def decode_workers(response: pb.ListWorkersResponse) -> list[WorkerStats]:
    """Do the reverse of `encode_workers`.

    Args:
        response: What the learner sent.
    """
    return [_WORKER.validate_python(_fields(worker)) for worker in response.workers]


def _fields(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
