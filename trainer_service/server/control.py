"""The Control service."""

import grpc

from trainer_service.learner.learner import Learner
from trainer_service.messages.control import encode_stats
from trainer_service.messages.generated.control_pb2 import GetStatsRequest, GetStatsResponse


class ControlServicer:
    """Answers people and scripts."""

    def __init__(self, learner: Learner) -> None:
        """Wrap a learner.

        Args:
            learner: The one that is asked.
        """
        self._learner = learner

    def get_stats(
        self, request: GetStatsRequest, context: grpc.ServicerContext
    ) -> GetStatsResponse:
        """Say how the run stands.

        Args:
            request: May hold a cursor into the history.
            context: Unused.
        """
        cursor = request.cursor if request.HasField("cursor") else None
        return encode_stats(self._learner.stats(cursor))
