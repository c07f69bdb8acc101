"""Every gRPC method that corral serves or calls, with its message types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

import grpc
from google.protobuf.message import Message

from trainer_service.messages.generated import control_pb2 as pb
from trainer_service.messages.generated import exchange_pb2, learner_pb2

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)


_MAX_REASON = 600  # Escaped, it must fit in the 8 KiB of metadata that clients take.


def refuse(context: grpc.ServicerContext, reason: Exception) -> NoReturn:
    """End a call whose request cannot be met.

    Args:
        context: The call's.
        reason: For the caller to read.
    """
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(reason)[:_MAX_REASON])


@dataclass(frozen=True)
class _Method(Generic[Request, Response]):
    service: str
    name: str
    request: type[Request]
    response: type[Response]

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"

    def _register(
        self, server: grpc.Server, handler: "grpc.RpcMethodHandler[Request, Response]"
    ) -> None:
        generic = grpc.method_handlers_generic_handler(self.service, {self.name: handler})
        server.add_generic_rpc_handlers([generic])


class UnaryMethod(_Method[Request, Response]):
    """One request, one response."""

    def serve(
        self, server: grpc.Server, answer: Callable[[Request, grpc.ServicerContext], Response]
    ) -> None:
        """Offer the method.

        Args:
            server: One that has not started.
            answer: Called on one of the server's threads for each request.
        """
        codec = self.request.FromString, self.response.SerializeToString
        self._register(server, grpc.unary_unary_rpc_method_handler(answer, *codec))

    def stub(self, channel: grpc.Channel) -> "grpc.UnaryUnaryMultiCallable[Request, Response]":
        """Make the function that calls the method.

        Args:
            channel: Leads to the server.
        """
        codec = self.request.SerializeToString, self.response.FromString
        return channel.unary_unary(self.path, *codec)


class DownloadMethod(_Method[Request, Response]):
    """One request, a stream of responses."""

    def serve(
        self,
        server: grpc.Server,
        answer: Callable[[Request, grpc.ServicerContext], Iterator[Response]],
    ) -> None:
        """Offer the method.

        Args:
            server: One that has not started.
            answer: Holds one of the server's threads until its last response has been taken.
        """
        codec = self.request.FromString, self.response.SerializeToString
        self._register(server, grpc.unary_stream_rpc_method_handler(answer, *codec))

    def stub(self, channel: grpc.Channel) -> "grpc.UnaryStreamMultiCallable[Request, Response]":
        """Make the function that calls the method.

        Args:
            channel: Leads to the server.
        """
        codec = self.request.SerializeToString, self.response.FromString
        return channel.unary_stream(self.path, *codec)


class StreamMethod(_Method[Request, Response]):
    """A stream in each direction."""

    def serve(
        self,
        server: grpc.Server,
        converse: Callable[[Iterator[Request], grpc.ServicerContext], Iterator[Response]],
    ) -> None:
        """Offer the method.

        Args:
            server: One that has not started.
            converse: Holds one of the server's threads for as long as its stream is open.
        """
        codec = self.request.FromString, self.response.SerializeToString
        self._register(server, grpc.stream_stream_rpc_method_handler(converse, *codec))

    def stub(self, channel: grpc.Channel) -> "grpc.StreamStreamMultiCallable[Request, Response]":
        """Make the function that opens a stream.

        Args:
            channel: Leads to the server.
        """
        codec = self.request.SerializeToString, self.response.FromString
        return channel.stream_stream(self.path, *codec)


ROLLOUT = StreamMethod(
    "corral.v1.Learner", "Rollout", learner_pb2.RolloutRequest, learner_pb2.RolloutResponse
)
CONTROL = "corral.v1.Control"
GET_STATS = UnaryMethod(CONTROL, "GetStats", pb.GetStatsRequest, pb.GetStatsResponse)
LIST_WORKERS = UnaryMethod(CONTROL, "ListWorkers", pb.ListWorkersRequest, pb.ListWorkersResponse)
PAUSE = UnaryMethod(CONTROL, "Pause", pb.PauseRequest, pb.PauseResponse)
RESUME = UnaryMethod(CONTROL, "Resume", pb.ResumeRequest, pb.ResumeResponse)
CHECKPOINT = UnaryMethod(CONTROL, "Checkpoint", pb.CheckpointRequest, pb.CheckpointResponse)
STOP = UnaryMethod(CONTROL, "Stop", pb.StopRequest, pb.StopResponse)
SET_PARAMETER = UnaryMethod(
    CONTROL, "SetParameter", pb.SetParameterRequest, pb.SetParameterResponse
)
AUTHENTICATE = UnaryMethod(CONTROL, "Authenticate", pb.AuthenticateRequest, pb.AuthenticateResponse)
DOWNLOAD = DownloadMethod(CONTROL, "Download", pb.DownloadRequest, pb.DownloadResponse)
EXCHANGE = UnaryMethod(
    "communicator_objects.UnityToExternalProto",
    "Exchange",
    exchange_pb2.Message,
    exchange_pb2.Message,
)
