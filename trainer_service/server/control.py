"""The Control service. `control.proto` documents each method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from trainer_service.core.errors import CorralError
from trainer_service.learner.learner import Learner
from trainer_service.messages.control import encode_stats, encode_workers
from trainer_service.messages.generated import control_pb2 as pb
from trainer_service.transport import methods
from trainer_service.transport.methods import Request, Response, UnaryMethod


def serve_control(server: grpc.Server, learner: Learner) -> None:
    """Answer people and scripts.

    Args:
        server: One that has not started.
        learner: The one that is asked.
    """

    def offer(method: UnaryMethod[Request, Response], act: Callable[[Request], Response]) -> None:
        def answer(request: Request, context: grpc.ServicerContext) -> Response:
            with _explaining(context):
                return act(request)

        method.serve(server, answer)

    def get_stats(request: pb.GetStatsRequest) -> pb.GetStatsResponse:
        return encode_stats(learner.stats(request.cursor if request.HasField("cursor") else None))

    def pause(_request: pb.PauseRequest) -> pb.PauseResponse:
        learner.set_paused(True)
        return pb.PauseResponse()

    def resume(_request: pb.ResumeRequest) -> pb.ResumeResponse:
        learner.set_paused(False)
        return pb.ResumeResponse()

    def set_parameter(request: pb.SetParameterRequest) -> pb.SetParameterResponse:
        outcome, warning = learner.set(request.name, None if request.unset else request.value)
        return pb.SetParameterResponse(outcome=outcome, warning=warning)

    def download(
        request: pb.DownloadRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.DownloadResponse]:
        with _explaining(context):
            for piece in learner.download(whole_run=request.whole_run):
                yield pb.DownloadResponse(path=piece.path, data=piece.data)

    offer(methods.GET_STATS, get_stats)
    offer(methods.LIST_WORKERS, lambda _: encode_workers(learner.roster.describe()))
    offer(methods.PAUSE, pause)
    offer(methods.RESUME, resume)
    offer(methods.CHECKPOINT, lambda _: pb.CheckpointResponse(steps=learner.checkpoint()))
    offer(methods.STOP, lambda _: pb.StopResponse(steps=learner.stop()))
    offer(methods.SET_PARAMETER, set_parameter)
    offer(methods.AUTHENTICATE, lambda _: pb.AuthenticateResponse())
    methods.DOWNLOAD.serve(server, download)


@contextmanager
def _explaining(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except CorralError as error:
        methods.refuse(context, error)
