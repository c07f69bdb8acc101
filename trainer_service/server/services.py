"""Registering the learner's gRPC services and its Prometheus collector."""

from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trainer_service.learner.learner import Learner
from trainer_service.messages.generated.control_pb2_grpc import add_ControlServicer_to_server
from trainer_service.messages.generated.learner_pb2_grpc import add_LearnerServicer_to_server
from trainer_service.server.control import ControlServicer
from trainer_service.server.rollout import RolloutServicer

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


def serve(
    server: grpc.Server, learner: Learner, metrics: "CollectorRegistry | None" = None
) -> None:
    """Start the server, with the Learner, Control, health and reflection services."""
    add_LearnerServicer_to_server(RolloutServicer(learner), server)
    add_ControlServicer_to_server(ControlServicer(learner), server)
    services = ("corral.v1.Learner", "corral.v1.Control")
    health_servicer = health.HealthServicer()
    for service in services:
        health_servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    server.start()
    if metrics is not None:
        from trainer_service.stats.prometheus import RunCollector

        collector = RunCollector(learner.stats, learner.list_workers, learner.newest_summaries)
        metrics.register(collector)
