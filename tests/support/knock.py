"""Calls every method of a learner, and prints each one's status as JSON.

python -m tests.support.knock ADDRESS CA_FILE [TOKEN]
"""

import json
import sys
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from trainer_service.messages.generated import control_pb2, learner_pb2
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint, open_channel

HEALTH_CHECK = "grpc.health.v1.Health/Check"
METHODS = [
    f"{service.full_name}/{method.name}"
    for module in (control_pb2, learner_pb2, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def knock(remote):
    def status(method):
        call = channel.stream_stream(f"/{method}")(iter([b""]), 30, remote.metadata)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with open_channel(remote) as channel:
        return {method: status(method) for method in METHODS}


def all_refused(statuses):
    return statuses == dict.fromkeys(METHODS, "UNAUTHENTICATED") | {HEALTH_CHECK: "OK"}


if __name__ == "__main__":
    address, ca_file = sys.argv[1:3]
    token = sys.argv[3] if len(sys.argv) > 3 else None
    endpoint = LearnerEndpoint(Address.parse(address), token, Path(ca_file).read_text())
    json.dump(knock(endpoint), sys.stdout)
