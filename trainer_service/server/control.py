"""The Control service. `control.proto` documents each method."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from grpc import ServicerContext, StatusCode

from trainer_service.core.errors import CorralError
from trainer_service.learner.learner import Learner
from trainer_service.messages.control import encode_stats, encode_workers
from trainer_service.messages.generated import control_pb2 as pb

_MAX_REASON_LENGTH = 600  # Escaped, a reason must fit in the 8 KiB of metadata that clients take.


@contextmanager
def reporting_errors(context: ServicerContext) -> Iterator[None]:
    """End a call with the message of any `CorralError`."""
    try:
        yield
    except CorralError as error:
        context.abort(StatusCode.FAILED_PRECONDITION, str(error)[:_MAX_REASON_LENGTH])


class ControlServicer:
    """Translates each call into one call of the learner."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def GetStats(self, request: pb.GetStatsRequest, _: ServicerContext) -> pb.GetStatsResponse:
        cursor = request.cursor if request.HasField("cursor") else None
        return encode_stats(self._learner.stats(cursor))

    def ListWorkers(self, *_: object) -> pb.ListWorkersResponse:
        return encode_workers(self._learner.list_workers())

    def RemoveWorker(
        self, request: pb.RemoveWorkerRequest, context: ServicerContext
    ) -> pb.RemoveWorkerResponse:
        with reporting_errors(context):
            self._learner.remove_worker(request.name)
        return pb.RemoveWorkerResponse()

    def ReadPlayerLog(
        self, request: pb.ReadPlayerLogRequest, context: ServicerContext
    ) -> pb.ReadPlayerLogResponse:
        with reporting_errors(context):
            text = self._learner.read_player_log(request.worker, request.player)
            return pb.ReadPlayerLogResponse(text=text)

    def GetFrames(self, *_: object) -> pb.GetFramesResponse:
        return pb.GetFramesResponse(frames=map(asdict, self._learner.frames()))

    def Pause(self, *_: object) -> pb.PauseResponse:
        self._learner.set_paused(True)
        return pb.PauseResponse()

    def Resume(self, *_: object) -> pb.ResumeResponse:
        self._learner.set_paused(False)
        return pb.ResumeResponse()

    def Checkpoint(self, _: object, context: ServicerContext) -> pb.CheckpointResponse:
        with reporting_errors(context):
            return pb.CheckpointResponse(steps=self._learner.checkpoint())

    def Stop(self, _: object, context: ServicerContext) -> pb.StopResponse:
        with reporting_errors(context):
            return pb.StopResponse(steps=self._learner.stop())

    def SetParameter(
        self, request: pb.SetParameterRequest, context: ServicerContext
    ) -> pb.SetParameterResponse:
        with reporting_errors(context):
            result = self._learner.set(request.name, None if request.unset else request.value)
            return pb.SetParameterResponse(outcome=result.outcome, warning=result.warning)

    def Authenticate(self, *_: object) -> pb.AuthenticateResponse:
        return pb.AuthenticateResponse()  # `AuthInterceptor` has checked the token.

    def Download(
        self, request: pb.DownloadRequest, context: ServicerContext
    ) -> Iterator[pb.DownloadResponse]:
        with reporting_errors(context):
            for chunk in self._learner.download(whole_run=request.whole_run, best=request.best):
                yield pb.DownloadResponse(path=chunk.path, data=chunk.data)
