"""A client for monitoring and controlling a running learner."""

import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from corral.credentials import (
    TOKEN_HINT,
    check_token,
    discover_endpoint,
    expand_user,
    find_stored_token,
    read_token,
)
from trainer_service.core.errors import CorralError
from trainer_service.core.output.file_transfer import FileChunk, write_chunks
from trainer_service.core.stats.run_stats import Frames, RunStats, WorkerStats
from trainer_service.messages.control import decode_stats, decode_workers
from trainer_service.messages.generated import control_pb2 as pb
from trainer_service.messages.generated.control_pb2_grpc import ControlStub
from trainer_service.runs.run_folder import RunFolder
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import (
    LearnerEndpoint,
    Metadata,
    error_details,
    open_channel,
)
from trainer_service.transport.proof import (
    NoProofError,
    WrongTokenError,
    call_metadata,
    expect_refusal,
)
from trainer_service.transport.tls import read_certificates
from trainer_service.transport.tokens import TOKEN_NAME

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_CERTIFICATE_FAILURE = re.compile("(?i)hostname verification|peer name|certificate|bad_signature")


class NoAnswerError(CorralError):
    """No learner answers at the address. It may not have started yet, or may have ended."""


class CallTimeoutError(NoAnswerError):
    """A call timed out, so the learner may still be running."""


class Client:
    """A connection to a run's Control service, usable as a context manager.

    Every method raises `CorralError` if no learner answers, or if the learner refuses the call.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
        plaintext: bool = False,
        timeout_s: float = 10.0,
    ) -> None:
        """Validate the arguments. The connection opens on the first call.

        Args:
            address: `HOST:PORT`, as the learner prints it, or the folder of a live run.
            token: The run's token. Defaults to `CORRAL_TOKEN`, or else to the token that corral
                generated for the run on this machine.
            tls_ca: A PEM file of certificates to trust, for a learner started with `--tls-cert`.
            tls_name: The host name in the learner's certificate, if it differs from `address`.
            plaintext: For a learner beyond loopback that was started with `--plaintext`. The token
                then goes to whatever listens at the address.
            timeout_s: The limit for each call. `checkpoint`, `stop` and `pull` have no limit,
                because they wait for the running update.

        Raises:
            CorralError: The address, the token or the certificates are malformed, or the
                folder has no live run.
        """
        if tls_name is not None and tls_ca is None:
            raise CorralError("--tls-name needs --tls-ca.")
        if plaintext and tls_ca is not None:
            raise CorralError(
                "--plaintext switches TLS off, and --tls-ca switches it on. Give only one."
            )
        location, learner_id = _locate(os.fspath(address))
        token = read_token(None) if token is None else check_token(token, "The token")
        certificates = None if tls_ca is None else read_certificates(expand_user(tls_ca))
        self._initial_endpoint = LearnerEndpoint(
            location, token, certificates, tls_name, learner_id=learner_id
        )
        self._endpoint = self._initial_endpoint  # with the credentials that discovery finds
        self._timeout_s = timeout_s
        self._uses_discovery = tls_ca is None and not plaintext
        self._channel: grpc.Channel | None = None
        self._channel_lock = threading.Lock()

    @property
    def address(self) -> str:
        """The learner's `HOST:PORT`."""
        return str(self._initial_endpoint.address)

    def stats(self, cursor: int | None = None) -> RunStats:
        """Fetch the run's current statistics.

        Args:
            cursor: Also fetch the summaries written since this cursor: 0 for all of them, or the
                `cursor` of an earlier result.
        """
        request = pb.GetStatsRequest(cursor=cursor)
        return decode_stats(self._call(lambda stub: stub.GetStats, request, is_public=True))

    def workers(self) -> list[WorkerStats]:
        """List the connected workers and their players."""
        request = pb.ListWorkersRequest()
        return decode_workers(self._call(lambda stub: stub.ListWorkers, request, is_public=True))

    def remove_worker(self, name: str) -> None:
        """Make a worker leave, and keep it out for as long as the learner runs."""
        self._call(lambda stub: stub.RemoveWorker, pb.RemoveWorkerRequest(name=_as_utf8(name)))

    def player_log(self, worker: str, player: int) -> str:
        """Fetch the end of a player's logs, which is empty if its worker did not launch it."""
        request = pb.ReadPlayerLogRequest(worker=_as_utf8(worker), player=player)
        return str(self._call(lambda stub: stub.ReadPlayerLog, request).text)

    def frames(self) -> list[Frames]:
        """Fetch what each camera and grid has last seen."""
        response = self._call(lambda stub: stub.GetFrames, pb.GetFramesRequest())
        return [Frames(each.behavior, each.sensor, each.png) for each in response.frames]

    def pause(self) -> None:
        """Pause every player."""
        self._call(lambda stub: stub.Pause, pb.PauseRequest())

    def resume(self) -> None:
        """Resume after `pause`."""
        self._call(lambda stub: stub.Resume, pb.ResumeRequest())

    def checkpoint(self) -> dict[str, int]:
        """Save now, and return the step at which each behaviour was saved."""
        response = self._call(lambda stub: stub.Checkpoint, pb.CheckpointRequest(), no_timeout=True)
        return dict(response.steps)

    def stop(self) -> dict[str, int]:
        """End the run, wait until it is saved, and return each behaviour's last step."""
        response = self._call(lambda stub: stub.Stop, pb.StopRequest(), no_timeout=True)
        return dict(response.steps)

    def set(self, name: str, value: float) -> str:
        """Change an environment parameter until its next lesson, or change a training setting.

        Args:
            name: An environment parameter; or `learning_rate`, `beta`, `epsilon` or `max_steps`,
                alone or as a path such as `behaviors.Ball.max_steps`.

        Returns:
            A sentence that describes the change. A name that looks misspelt logs a warning.
        """
        return self._set(name, float(value))

    def unset(self, name: str) -> str:
        """Undo `set`, and return a sentence that describes the change."""
        return self._set(name, None)

    def pull(
        self, folder: str | os.PathLike[str] = ".", *, whole_run: bool = False, best: bool = False
    ) -> list[Path]:
        """Download a model of each behaviour's current weights, and return the files' paths.

        Args:
            folder: The destination. Existing files of the same names are replaced.
            whole_run: Download the whole run folder instead.
            best: Download the best models instead.
        """

        def download(stub: ControlStub, metadata: Metadata) -> list[Path]:
            request = pb.DownloadRequest(whole_run=whole_run, best=best)
            responses = stub.Download(request, metadata=metadata)
            chunks = (FileChunk(response.path, response.data) for response in responses)
            return write_chunks(chunks, Path(folder), models_only=not whole_run)

        self.stats()  # The download has no timeout, so first check that a learner answers.
        return self._invoke(download)

    def close(self) -> None:
        """Close the connection. A later call reopens it."""
        with self._channel_lock:
            if self._channel is not None:
                self._channel.close()
            self._channel = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _set(self, name: str, value: float | None) -> str:
        outcome, warning = set_parameter(self, name, value)
        if warning:
            log.warning("%s", warning)
        return outcome

    def _call(
        self,
        method: Callable[[ControlStub], Any],
        request: object,
        *,
        no_timeout: bool = False,
        is_public: bool = False,
    ) -> Any:
        timeout_s = None if no_timeout else self._timeout_s
        return self._invoke(
            lambda stub, metadata: method(stub)(request, timeout_s, metadata), is_public=is_public
        )

    def _connect(self) -> grpc.Channel:
        with self._channel_lock:
            if self._channel is None:
                endpoint = self._initial_endpoint
                _check_host_name(endpoint.address)
                if self._uses_discovery:
                    endpoint = discover_endpoint(endpoint, self._timeout_s)
                self._endpoint = endpoint
                self._channel = open_channel(endpoint)
            return self._channel

    def _invoke(
        self, call: Callable[[ControlStub, Metadata], _Result], *, is_public: bool = False
    ) -> _Result:
        """Run an RPC, retry it with a stored token if one is requested, and translate errors.

        Args:
            is_public: Whether a learner on loopback may answer the call without a token.
        """
        try:
            channel = self._connect()
            if not is_public:
                expect_refusal(channel, self._endpoint, self._timeout_s)
            metadata = call_metadata(channel, self._endpoint, self._timeout_s)
            return call(ControlStub(channel), metadata)
        except NoProofError as error:
            self.close()
            raise NoAnswerError(str(error)) from None
        except WrongTokenError as error:
            self.close()  # If the token was a stored one, the next call looks for it anew.
            raise CorralError(f"{error} {TOKEN_HINT}") from None
        except grpc.RpcError as error:
            token = _find_requested_token(error) if self._endpoint.token is None else None
            if token:
                self._endpoint = replace(self._endpoint, token=token)
                return self._invoke(call)
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self.close()  # The next learner at this address may need other credentials.
            raise _corral_error(error, self._endpoint, self._uses_discovery) from error


def _locate(run: str) -> tuple[Address, str | None]:
    """Return a run's address. For a folder, also return the id that only its learner has."""
    # Unlike Path.is_dir, this does not raise for a name that is too long.
    if os.path.isdir(run):  # noqa: PTH112
        folder = RunFolder.at(Path(run))
        address = folder.live_address()
        if address is None:
            raise CorralError(f"No run is live in {run}.")
        return Address.parse(address), folder.lease.holder_id()
    if ":" not in run:
        raise CorralError(f"{run!r} is neither a run's folder nor an address like 127.0.0.1:7600.")
    return Address.parse(run), None


def worker_endpoint(client: Client) -> LearnerEndpoint:
    """Check the token, and return an endpoint for workers that stays valid across a resume."""
    client._call(lambda stub: stub.Authenticate, pb.AuthenticateRequest())
    return replace(client._endpoint, learner_id=None)


def worker_flags(client: Client) -> list[str]:
    """List the flags with which `corral worker` would connect as this client does."""
    given = client._initial_endpoint
    flags = []
    if given.token:
        flags += ["--token-file", "token"]
    if given.tls_ca:
        flags += ["--tls-ca", "cert.pem"]
    elif not client._uses_discovery:
        flags.append("--plaintext")
    if given.tls_name:
        flags += ["--tls-name", given.tls_name]
    return flags


def set_parameter(client: Client, name: str, value: float | None) -> tuple[str, str]:
    """Set a value, or unset it with None. Return the outcome, and any warning about the name."""
    request = pb.SetParameterRequest(name=_as_utf8(name), value=value or 0.0, unset=value is None)
    response = client._call(lambda stub: stub.SetParameter, request)
    return response.outcome, response.warning


def _as_utf8(name: str) -> str:
    """Replace invalid Unicode, on which protobuf would raise before the learner sees the name."""
    return name.encode(errors="surrogatepass").decode(errors="replace")


def _check_host_name(address: Address) -> None:
    """Name a failed DNS lookup, which gRPC reports as a timeout. A proxy does its own lookups."""
    if not (address.is_loopback or _has_proxy()):
        try:
            socket.getaddrinfo(address.bare_host, address.port)
        except (socket.gaierror, UnicodeError) as error:
            raise NoAnswerError(
                f"Cannot find the host {address.host!r}: {error}. Check its spelling, or give its "
                "IP address."
            ) from None


def _has_proxy() -> bool:
    return any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy")))


def _find_requested_token(error: grpc.RpcError) -> str | None:
    names = (str(item.value) for item in error.trailing_metadata() or () if item.key == TOKEN_NAME)
    return find_stored_token(next(names, ""))


def _corral_error(error: grpc.RpcError, endpoint: LearnerEndpoint, discovered: bool) -> CorralError:
    code = error.code()
    details = str(error.details())
    address = endpoint.address
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        return CorralError(details)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        reason = "needs a token" if endpoint.token is None else "refuses this token"
        return CorralError(f"The run at {address} {reason}. {TOKEN_HINT}")
    if code == grpc.StatusCode.NOT_FOUND:
        return NoAnswerError(f"The run is not live. Another run now has its port, at {address}.")
    if code == grpc.StatusCode.UNKNOWN:
        return CorralError(f"The run at {address} could not answer: {details}")
    if _CERTIFICATE_FAILURE.search(details):
        return _certificate_error(details, endpoint, discovered)
    return _no_answer_error(error, address)


def _certificate_error(details: str, endpoint: LearnerEndpoint, discovered: bool) -> CorralError:
    address = endpoint.address
    if not discovered:
        return CorralError(
            f"The certificate at {address} is not trusted, or is for another host. Check --tls-ca, "
            f"or name its host with --tls-name. gRPC says: {details}"
        )
    if endpoint.token is None:  # The learner began to answer only after the discovery.
        return NoAnswerError(f"The run at {address} is starting, or needs a token.")
    return CorralError(f"The run at {address} does not match this token. {TOKEN_HINT}")


def _no_answer_error(error: grpc.RpcError, address: Address) -> NoAnswerError:
    code = error.code()
    details = str(error.details())
    advice = f"gRPC says: {error_details(error)}"
    if "WRONG_VERSION_NUMBER" in details or "Handshake read failed" in details:
        advice = "If the run was started with --plaintext, give --plaintext here too."
    if _has_proxy() and not address.is_loopback:
        advice += " A proxy is set, so you may need to add the run's host to no_proxy."
    error_type = CallTimeoutError if code == grpc.StatusCode.DEADLINE_EXCEEDED else NoAnswerError
    return error_type(
        f"No corral run answers at {address} ({code.name}). "
        f"A live run's address is in its run_logs/address. {advice}"
    )
