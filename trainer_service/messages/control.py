"""Conversion between `run_stats.py` and `control.proto`, which have the same field names."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import TypeAdapter

from trainer_service.core.stats.run_stats import RunStats, WorkerStats
from trainer_service.messages.generated import control_pb2 as pb

_RUN_STATS = TypeAdapter(RunStats)
_WORKER_STATS = TypeAdapter(WorkerStats)


def encode_stats(stats: RunStats) -> pb.GetStatsResponse:
    fields = _RUN_STATS.dump_python(stats)
    # protobuf 5 takes a dict for any message but a map's value.
    fields["behaviors"] = {
        name: pb.BehaviorStats(**behavior) for name, behavior in fields["behaviors"].items()
    }
    fields["current_lessons"] = {
        name: pb.LessonStats(**lesson) for name, lesson in fields["current_lessons"].items()
    }
    return pb.GetStatsResponse(**fields)


def decode_stats(response: pb.GetStatsResponse) -> RunStats:
    return _RUN_STATS.validate_python(_to_dict(response))


def encode_workers(workers: Sequence[WorkerStats]) -> pb.ListWorkersResponse:
    return pb.ListWorkersResponse(workers=map(asdict, workers))


def decode_workers(response: pb.ListWorkersResponse) -> list[WorkerStats]:
    return [_WORKER_STATS.validate_python(_to_dict(worker)) for worker in response.workers]


def _to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
