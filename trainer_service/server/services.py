"""All that the learner's port offers."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trainer_service.learner.learner import Learner
from trainer_service.server.control import ControlServicer
from trainer_service.server.rollout import RolloutServicer
from trainer_service.transport.methods import GET_STATS, ROLLOUT


def serve(server: grpc.Server, learner: Learner) -> None:
    """Start answering for Learner, Control, health and reflection.

    Args:
        server: From `port.listening`.
        learner: What the services speak for.
    """
    ROLLOUT.serve(server, RolloutServicer(learner).rollout)
    GET_STATS.serve(server, ControlServicer(learner).get_stats)
    services = (ROLLOUT.service, GET_STATS.service)
    health_servicer = health.HealthServicer()
    for service in services:
        health_servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    server.start()
