"""Watching and steering a running learner."""

import logging
import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from corral.credentials import (
    GIVE_THE_TOKEN,
    check_token,
    discover,
    find_token,
    given_token,
    user_path,
)
from trainer_service.core.errors import CorralError
from trainer_service.core.file_transfer import FileChunk, write_chunks
from trainer_service.core.run_stats import RunStats, WorkerStats
from trainer_service.messages.control import decode_stats, decode_workers
from trainer_service.messages.generated import control_pb2 as pb
from trainer_service.messages.generated.control_pb2_grpc import ControlStub
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint, open_channel
from trainer_service.transport.tls import read_certificates
from trainer_service.transport.tokens import TOKEN_NAME

log = logging.getLogger(__name__)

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
        plaintext: bool = False,
        timeout_s: float = 10.0,
    ) -> None:
        """Get ready to call; nothing is sent yet.

        Args:
            address: `HOST:PORT`, as the learner prints it and writes it to `run_logs/address`.
            token: The run's. The default is `CORRAL_TOKEN`, or else the one that corral made for
                the run on this machine.
            tls_ca: A PEM file of certificates to trust, for a learner that was given its own.
            tls_name: The host to expect in the learner's certificate, if not the address's.
            plaintext: For a learner beyond loopback that was started with `--plaintext`.
            timeout_s: How long a call may take. `checkpoint`, `stop` and `pull` have no limit,
                since they wait for an update.

        Raises:
            CorralError: The address, the token or the certificates are malformed.
        """
        if tls_name is not None and tls_ca is None:
            raise CorralError("--tls-name needs --tls-ca.")
        if plaintext and tls_ca is not None:
            raise CorralError("--plaintext switches TLS off and --tls-ca on. Give only one.")
        self._given = self._remote = LearnerEndpoint(
            Address.parse(address),
            given_token(None) if token is None else check_token(token, "The token"),
            None if tls_ca is None else read_certificates(user_path(tls_ca)),
            tls_name,
        )
        self._timeout_s, self._discovers = timeout_s, tls_ca is None and not plaintext
        self._channel: grpc.Channel | None = None
        self._opening = threading.Lock()

    def stats(self, cursor: int | None = None) -> RunStats:
        """Fetch the run as it stands.

        Args:
            cursor: Also fetch the summaries written since then: 0 for all, or the `cursor` of an
                earlier answer.
        """
        return decode_stats(self._call("GetStats", pb.GetStatsRequest(cursor=cursor)))

    def workers(self) -> list[WorkerStats]:
        """List the connected workers and their players."""
        return decode_workers(self._call("ListWorkers", pb.ListWorkersRequest()))

    def pause(self) -> None:
        """Hold every player still."""
        self._call("Pause", pb.PauseRequest())

    def resume(self) -> None:
        """Let the players go on."""
        self._call("Resume", pb.ResumeRequest())

    def checkpoint(self) -> dict[str, int]:
        """Save now, and return the step at which each behaviour was saved."""
        return dict(self._call("Checkpoint", pb.CheckpointRequest(), is_slow=True).steps)

    def stop(self) -> dict[str, int]:
        """End the run, wait until it is saved, and return each behaviour's last step."""
        return dict(self._call("Stop", pb.StopRequest(), is_slow=True).steps)

    def set(self, name: str, value: float) -> str:
        """Change an environment parameter until its next lesson, or a setting of the training.

        Args:
            name: A parameter as the scene asks for it; or `learning_rate`, `beta`, `epsilon` or
                `max_steps`, alone or as a path such as `behaviors.Ball.max_steps`.
            value: A constant.

        Returns:
            A sentence that says what has changed. A name that looks misspelt logs a warning.
        """
        return self._set(name, value=float(value))

    def unset(self, name: str) -> str:
        """Undo `set`, and return a sentence that says what has changed.

        Args:
            name: As it was set.
        """
        return self._set(name, unset=True)

    def pull(self, folder: str | os.PathLike[str] = ".", *, whole_run: bool = False) -> list[Path]:
        """Download a model of each behaviour's present weights, and list the files.

        Args:
            folder: Where to. Files of the same names are replaced.
            whole_run: Download what is in the run's folder instead.
        """

        def download(channel: grpc.Channel) -> list[Path]:
            responses = ControlStub(channel).Download(
                pb.DownloadRequest(whole_run=whole_run), metadata=self._remote.metadata
            )
            pieces = (FileChunk(response.path, response.data) for response in responses)
            return write_chunks(pieces, Path(folder), models_only=not whole_run)

        self.stats()  # Only a call with a time limit gives up soon on a silent address.
        return self._explaining(download)

    def close(self) -> None:
        """Drop the connection."""
        with self._opening:
            if self._channel is not None:
                self._channel.close()
            self._channel = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _set(self, name: str, value: float = 0.0, *, unset: bool = False) -> str:
        # Bytes that are no text would make protobuf raise before the learner can explain.
        name = name.encode(errors="surrogatepass").decode(errors="replace")
        request = pb.SetParameterRequest(name=name, value=value, unset=unset)
        response = self._call("SetParameter", request)
        if response.warning:
            log.warning("%s", response.warning)
        return str(response.outcome)

    def _call(self, method: str, request: object, *, is_slow: bool = False) -> Any:
        timeout_s = None if is_slow else self._timeout_s
        return self._explaining(
            lambda channel: getattr(ControlStub(channel), method)(
                request, timeout_s, self._remote.metadata
            )
        )

    def _open(self) -> grpc.Channel:
        with self._opening:
            if self._channel is None:
                given = self._given
                self._remote = discover(given, self._timeout_s) if self._discovers else given
                self._channel = open_channel(self._remote)
            return self._channel

    def _explaining(self, call: Callable[[grpc.Channel], _Result]) -> _Result:
        try:
            return call(self._open())
        except grpc.RpcError as error:
            if self._remote.token is None and (token := _find_wanted_token(error)):
                self._remote = replace(self._remote, token=token)
                return self._explaining(call)
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self.close()  # Whoever listens there next may need other credentials.
            raise _explain(error, self._remote, is_discovered=self._discovers) from error


def expect_learner(client: Client, learner_id: str) -> None:
    """Make a client reach one learner or none.

    Args:
        client: One that has made no call yet.
        learner_id: As a run's folder gives it.
    """
    client._given = replace(client._given, learner_id=learner_id)


def remote_of(client: Client) -> LearnerEndpoint:
    """Check the token, and return what a worker needs to reach the learner and its successors.

    Args:
        client: Any.
    """
    client._call("Authenticate", pb.AuthenticateRequest())
    return replace(client._remote, learner_id=None)


def _find_wanted_token(error: grpc.RpcError) -> str | None:
    names = (str(item.value) for item in error.trailing_metadata() or () if item.key == TOKEN_NAME)
    return find_token(next(names, ""))


def _explain(error: grpc.RpcError, remote: LearnerEndpoint, *, is_discovered: bool) -> CorralError:
    code, details, where = error.code(), str(error.details()), remote.address
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        return CorralError(details)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        verdict = "needs a token" if remote.token is None else "refuses this token"
        return CorralError(f"The run at {where} {verdict}. {GIVE_THE_TOKEN}")
    if code == grpc.StatusCode.NOT_FOUND:
        return NoAnswerError(f"That run is not live. Another run now has its port, at {where}.")
    if code == grpc.StatusCode.UNKNOWN:
        return CorralError(f"The run at {where} could not answer: {details}")
    if re.search("(?i)hostname verification|peer name|certificate|bad_signature", details):
        if is_discovered:
            return CorralError(f"The run at {where} does not match this token. {GIVE_THE_TOKEN}")
        return CorralError(
            f"The certificate at {where} is not trusted, or is for another host. Check --tls-ca, "
            f"or name its host with --tls-name. gRPC says: {details}"
        )
    advice = f"gRPC says: {details}"
    if "WRONG_VERSION_NUMBER" in details or "Handshake read failed" in details:
        advice = "If it was started with --plaintext, give that here too."
    if any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy"))):
        advice += "" if where.is_loopback else " A proxy is set, so it may belong in no_proxy."
    kind = SlowAnswerError if code == grpc.StatusCode.DEADLINE_EXCEEDED else NoAnswerError
    return kind(
        f"No corral run answers at {where} ({code.name}). "
        f"A live run's address is in its run_logs/address. {advice}"
    )
