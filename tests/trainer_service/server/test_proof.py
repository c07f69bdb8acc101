"""Who is given the token, and certificates with which nobody could connect."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import grpc
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from corral import Client, CorralError
from corral.cli.main import cli
from corral.client import worker_endpoint
from corral.credentials import load_or_create_token
from tests.support.in_process import run_settings
from tests.support.network import make_certificates
from tests.support.processes import free_port, tokens_at, wait_until
from tests.support.relay import Relay
from trainer_service.messages.generated import control_pb2, control_pb2_grpc
from trainer_service.server.port import listening
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import (
    LearnerEndpoint,
    check_handshake,
    empty_call,
    open_channel,
)
from trainer_service.transport.proof import call_metadata
from trainer_service.transport.tls import TlsIdentity
from trainer_service.transport.tokens import TOKEN_NAME, TokenVerifier, public_token_name
from workers.plan import PlayerPlan, WorkerPlan
from workers.worker import Worker

PAUSE = "/corral.v1.Control/Pause"


class Control(control_pb2_grpc.ControlServicer):
    def Pause(self, *_):  # noqa: N802
        return control_pb2.PauseResponse()

    def Authenticate(self, *_):  # noqa: N802
        return control_pb2.AuthenticateResponse()


class Stranger(grpc.GenericRpcHandler):
    """Asks for a token by its public name, and notes what it is sent."""

    def __init__(self, token):
        self.name = public_token_name(token)
        self.calls = []

    def service(self, details):
        self.calls.append((details.method, dict(details.invocation_metadata)))

        def refuse(_, context):
            context.set_trailing_metadata([(TOKEN_NAME, self.name)])
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "")

        return grpc.stream_stream_rpc_method_handler(refuse)


@pytest.fixture
def token(tmp_path, monkeypatch):
    for name, value in tokens_at(tmp_path).items():
        monkeypatch.setenv(name, str(value))
    return load_or_create_token("a run")[0]


@contextmanager
def learner(token, port=0):
    with listening(Address("127.0.0.1", port), TokenVerifier.for_token(token)) as (server, address):
        control_pb2_grpc.add_ControlServicer_to_server(Control(), server)
        server.start()
        yield address


@contextmanager
def stranger(token, port):
    server = grpc.server(ThreadPoolExecutor(2), [handler := Stranger(token)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield handler.calls
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize("is_given", [False, True])
def test_a_listener_that_only_knows_the_tokens_name_gets_no_token(token, is_given):
    with stranger(token, port := free_port()) as calls:
        client = Client(f"127.0.0.1:{port}", token=token if is_given else None)
        with client, pytest.raises(CorralError, match="does not prove that it knows the token"):
            client.pause()
    assert calls
    assert not [metadata for _, metadata in calls if "authorization" in metadata]


def test_a_listener_that_asks_for_no_token_is_not_joined():
    with listening(Address("127.0.0.1", 0)) as (server, address):
        control_pb2_grpc.add_ControlServicer_to_server(Control(), server)
        server.start()
        with Client(str(address)) as client, pytest.raises(CorralError, match="does not prove"):
            worker_endpoint(client)


def test_the_hash_that_a_job_is_sent_proves_nothing(token):
    sent = TokenVerifier.for_token(token)
    with listening(Address("127.0.0.1", 0), replace(sent, proof_key=sent.digests[0])) as (
        server,
        address,
    ):
        control_pb2_grpc.add_ControlServicer_to_server(Control(), server)
        server.start()
        with Client(str(address)) as client, pytest.raises(CorralError, match="refuses this token"):
            client.pause()


def test_a_port_that_passes_the_challenge_on_gets_the_token_only_with_plaintext(token):
    with learner(token) as address, closing(Relay(str(address))) as relay:
        with Client(relay.address) as client, pytest.raises(CorralError, match="passes calls on"):
            client.pause()
        with Client(relay.address, plaintext=True) as client:
            client.pause()


def test_a_client_goes_on_with_a_resumed_learner_and_other_programs_with_a_bearer_token(token):
    with Client(f"localhost:{(port := free_port())}") as client:
        for _ in range(2):
            with learner(token, port) as address, open_channel(LearnerEndpoint(address)) as channel:
                client.pause()
                empty_call(channel, PAUSE, 30, (("authorization", f"Bearer {token}"),))
        with learner("another", port), pytest.raises(CorralError, match="refuses this token"):
            client.pause()


def test_what_a_learner_was_sent_neither_shows_the_token_nor_opens_the_next_learner(token):
    endpoint = LearnerEndpoint(Address("127.0.0.1", free_port()), token, asks_for_proof=True)
    with learner(token, endpoint.address.port), open_channel(endpoint) as channel:
        sent = call_metadata(channel, endpoint, 30)
        empty_call(channel, PAUSE, 30, sent)
    secret = token.partition(".")[2]
    assert secret not in str(sent)
    assert secret.encode().hex() not in str(sent)
    with learner(token, endpoint.address.port), open_channel(endpoint) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            empty_call(channel, PAUSE, 30, sent)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_waiting_worker_sends_a_stranger_nothing_and_says_why(token, tmp_path):
    with learner(token) as address, Client(str(address)) as client:
        endpoint = worker_endpoint(client)
    players = PlayerPlan.of(run_settings(tmp_path), tmp_path, tmp_path, {})
    plan = WorkerPlan(learner=endpoint, numbers=(0,), players=players)
    notices = []
    stop = threading.Event()
    with stranger(token, address.port) as calls, ThreadPoolExecutor(1) as thread:
        thread.submit(Worker(plan, stop.is_set, notices.append, explain_after_s=0).run)
        try:
            wait_until(lambda: len(calls) > 1 and notices)
        finally:
            stop.set()
    assert {method for method, _ in calls} == {"/corral.v1.Control/Authenticate"}
    assert not [metadata for _, metadata in calls if "authorization" in metadata]
    assert "does not prove that it knows the token" in notices[0].text


@pytest.mark.parametrize(
    "certificate",
    [
        {"days_left": -1},
        {"key": ed25519.Ed25519PrivateKey.generate()},
        {"key": ec.generate_private_key(ec.SECP521R1())},
    ],
    ids=["expired", "Ed25519", "P-521"],
)
def test_a_certificate_that_grpc_does_not_take_is_refused_at_once(
    tmp_path, monkeypatch, certificate
):
    monkeypatch.chdir(tmp_path)
    make_certificates(tmp_path, "127.0.0.1", **certificate)
    words = ["learner", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    result = CliRunner().invoke(cli, words, obj={})
    assert result.exit_code == 1
    assert "No client can connect with the --tls-cert" in result.output
    assert "gRPC" in result.output
    assert not (tmp_path / "results").exists()


def test_the_kinds_of_key_that_the_refusal_recommends_work(tmp_path):
    for key in (rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())):
        make_certificates(tmp_path, "127.0.0.1", key)
        check_handshake(TlsIdentity.read(tmp_path / "cert.pem", tmp_path / "key.pem"))
