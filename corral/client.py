"""Watching and steering a running learner."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

import grpc

from corral.tokens import check_token, find_token, given_token, user_path
from trainer_service.core.errors import CorralError
from trainer_service.core.parcels import Piece, unpack
from trainer_service.core.run_stats import RunStats, WorkerStats
from trainer_service.messages.control import decode_stats, decode_workers
from trainer_service.messages.generated import control_pb2 as pb
from trainer_service.transport import methods
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import Remote, open_channel
from trainer_service.transport.methods import Request, Response, UnaryMethod
from trainer_service.transport.tls import read_certificates
from trainer_service.transport.tokens import TOKEN_NAME, TOKEN_VARIABLE

_Result = TypeVar("_Result")


class NoAnswerError(CorralError):
    """Nothing that speaks like a learner is at the address, or not yet, or no longer."""


class SlowAnswerError(NoAnswerError):
    """A call ran out of time, so the learner may still be there."""


class Client:
    """A connection to a run's Control service. It can be used in a `with` statement.

    Every method raises `CorralError` if no run answers, or if the run refuses.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
        timeout_s: float = 10.0,
    ) -> None:
        """Get ready to call; nothing is sent yet.

        Args:
            address: `HOST:PORT`, as the learner prints it and writes it to `run_logs/address`.
            token: The run's. The default is `CORRAL_TOKEN`, or else the one that corral made for
                the run on this machine.
            tls_ca: A PEM file of certificates to trust. With it the connection uses TLS.
            tls_name: The host to expect in the learner's certificate, if not the address's.
            timeout_s: How long a call may take. `checkpoint`, `stop` and `pull` have no limit,
                since they wait for an update.

        Raises:
            CorralError: The address, the token or the certificates are malformed.
        """
        if tls_name is not None and tls_ca is None:
            raise CorralError("--tls-name needs --tls-ca.")
        self._remote = Remote(
            Address.parse(address),
            given_token(None) if token is None else check_token(token, "The token"),
            None if tls_ca is None else read_certificates(user_path(tls_ca)),
            tls_name,
        )
        self._timeout_s = timeout_s
        self._channel = open_channel(self._remote)

    def stats(self, cursor: int | None = None) -> RunStats:
        """Fetch the run as it stands.

        Args:
            cursor: Also fetch the summaries written since then: 0 for all, or the `cursor` of an
                earlier answer.
        """
        return decode_stats(self._call(methods.GET_STATS, pb.GetStatsRequest(cursor=cursor)))

    def workers(self) -> list[WorkerStats]:
        """List the connected workers and their players."""
        return decode_workers(self._call(methods.LIST_WORKERS, pb.ListWorkersRequest()))

    def pause(self) -> None:
        """Hold every player still."""
        self._call(methods.PAUSE, pb.PauseRequest())

    def resume(self) -> None:
        """Let the players go on."""
        self._call(methods.RESUME, pb.ResumeRequest())

    def checkpoint(self) -> dict[str, int]:
        """Save now, and return the step at which each behaviour was saved."""
        return dict(self._call(methods.CHECKPOINT, pb.CheckpointRequest(), is_slow=True).steps)

    def stop(self) -> dict[str, int]:
        """End the run, wait until it is saved, and return each behaviour's last step."""
        return dict(self._call(methods.STOP, pb.StopRequest(), is_slow=True).steps)

    def set(self, name: str, value: float) -> None:
        """Give every player an environment parameter, until that parameter's next lesson.

        Args:
            name: As the scene asks for it.
            value: A constant.
        """
        # Bytes that are no text would make protobuf raise before the learner can explain.
        name = name.encode(errors="surrogatepass").decode(errors="replace")
        self._call(methods.SET_PARAMETER, pb.SetParameterRequest(name=name, value=float(value)))

    def pull(self, folder: str | os.PathLike[str] = ".", *, whole_run: bool = False) -> list[Path]:
        """Download a model of each behaviour's present weights, and list the files.

        Args:
            folder: Where to. Files of the same names are replaced.
            whole_run: Download what is in the run's folder instead.
        """

        def download() -> list[Path]:
            responses = methods.DOWNLOAD.stub(self._channel)(
                pb.DownloadRequest(whole_run=whole_run), metadata=self._remote.metadata
            )
            pieces = (Piece(response.path, response.data) for response in responses)
            return unpack(pieces, Path(folder), models_only=not whole_run)

        self.stats()  # Only a call with a time limit gives up soon on a silent address.
        return self._explaining(download)

    def close(self) -> None:
        """Drop the connection."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _call(
        self, method: UnaryMethod[Request, Response], request: Request, *, is_slow: bool = False
    ) -> Response:
        call, timeout_s = method.stub(self._channel), None if is_slow else self._timeout_s
        return self._explaining(lambda: call(request, timeout_s, self._remote.metadata))

    def _explaining(self, call: Callable[[], _Result]) -> _Result:
        try:
            return call()
        except grpc.RpcError as error:
            if self._remote.token is None and (token := _find_wanted_token(error)):
                self._remote = replace(self._remote, token=token)
                return self._explaining(call)
            raise _explain(error, self._remote) from error


def remote_of(client: Client) -> Remote:
    """Return what a worker needs to reach the same learner.

    Args:
        client: One that has had an answer, and so has found its token.
    """
    return client._remote


def _find_wanted_token(error: grpc.RpcError) -> str | None:
    names = (str(item.value) for item in error.trailing_metadata() or () if item.key == TOKEN_NAME)
    return find_token(next(names, ""))


def _explain(error: grpc.RpcError, remote: Remote) -> CorralError:
    code, details, where = error.code(), str(error.details()), remote.address
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        return CorralError(details)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        verdict = "needs a token" if remote.token is None else "refuses this token"
        return CorralError(
            f"The run at {where} {verdict}. Give its own in {TOKEN_VARIABLE} or --token-file."
        )
    if code == grpc.StatusCode.UNKNOWN:
        return CorralError(f"The run at {where} could not answer: {details}")
    if re.search("(?i)hostname verification|peer name|certificate|bad_signature", details):
        return CorralError(
            f"The certificate at {where} is not trusted, or is for another host. Check --tls-ca, "
            f"or name its host with --tls-name. gRPC says: {details}"
        )
    advice = "If it uses TLS, give --tls-ca." if remote.tls_ca is None else f"gRPC says: {details}"
    if any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy"))):
        advice += "" if where.is_loopback else " A proxy is set, so it may belong in no_proxy."
    kind = SlowAnswerError if code == grpc.StatusCode.DEADLINE_EXCEEDED else NoAnswerError
    return kind(
        f"No corral run answers at {where} ({code.name}). "
        f"A live run's address is in its run_logs/address. {advice}"
    )
