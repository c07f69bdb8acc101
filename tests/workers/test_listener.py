"""Our own end of gRPC, against gRPC's client and against any bytes at all."""

import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.transport.endpoints import (
    UNITY_EXCHANGE,
    AddressUnavailableError,
    exchange_stub,
)
from workers.envs.selector import WakeableSelector
from workers.envs.unity import http2
from workers.envs.unity.listener import Listener, open_port

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA = 0
HEADERS = 1
RESET = 3
SETTINGS = 4
PING = 6
WINDOW = 8


def echo(request):
    return request


@pytest.fixture
def serve_client():
    """Runs a client in a thread, while this one serves it."""

    def serve_client(client, respond=echo, options=(), window=http2.MAX_WINDOW):
        with (
            closing(WakeableSelector()) as selector,
            closing(Listener(0, selector, lambda _call: None, window)) as listener,
            ThreadPoolExecutor() as threads,
            grpc.insecure_channel(
                f"localhost:{listener.port}",
                [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1), *options],
            ) as channel,
        ):
            done = threads.submit(client, channel, listener.port)
            while not done.done():
                selector.wait(0.01)
                while call := listener.pending_call():
                    response = respond(call.request)
                    if response is None:
                        break
                    listener.answer(response)
            return done.result()

    return serve_client


def carrying(size):
    return Message(output={"step": {"side_channel": bytes(range(256)) * (size // 256)}})


@pytest.mark.parametrize("options", [(), [("grpc.http2.bdp_probe", 0)]], ids=["usual", "narrow"])
def test_messages_of_any_size_pass_both_ways_for_ever(serve_client, options):
    small_window = 8 << 20  # The requests fill it several times, so it must be refilled.
    sizes = [0, 256, 70_000] + [4_000_000] * 6 + [1024] * 500
    requests = [carrying(size) for size in sizes]

    def client(channel, _port):
        return [exchange_stub(channel)(each, timeout=60) == each for each in requests]

    assert all(serve_client(client, options=options, window=small_window))


def test_a_request_may_be_larger_than_any_answer_and_than_a_frame(serve_client):
    request = carrying(20_000_000)
    received = []

    def respond(message):
        received.append(message)
        return Message()

    serve_client(lambda channel, _port: exchange_stub(channel)(request, timeout=60), respond)
    assert received == [request]


@pytest.mark.parametrize("reason", ["short", "größer als 100%\n" * 9, "😀" * 5000])
def test_a_refusal_carries_its_reason(serve_client, reason):
    def client(channel, _port):
        return exchange_stub(channel).future(Message(), timeout=60).exception()

    error = serve_client(client, lambda _request: CorralError(reason))
    assert error.code().name == "FAILED_PRECONDITION"
    assert error.details() == reason[:600]


def test_bad_calls_are_refused_and_the_connection_goes_on(serve_client, monkeypatch):
    monkeypatch.setattr(http2, "MAX_MESSAGE_BYTES", 1 << 20)

    def client(channel, port):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
            while browser.recv(1024):
                pass
        raw = channel.unary_unary(UNITY_EXCHANGE)
        stream = channel.stream_unary(UNITY_EXCHANGE)
        calls = [
            raw.future(b"\xff" * 9, timeout=60),
            raw.future(bytes(9 << 20), timeout=60),
            raw.future(bytes(1000), timeout=60, compression=grpc.Compression.Gzip),
            stream.future(iter([]), timeout=60),
            stream.future(iter([b"", b""]), timeout=60),
        ]
        return [call.code().name for call in calls], raw(b"", timeout=60)

    assert serve_client(client) == (["INTERNAL", "RESOURCE_EXHAUSTED", *["INTERNAL"] * 3], b"")


def test_a_call_that_was_given_up_does_not_take_the_next_ones_answer(serve_client):
    has_given_up = threading.Event()

    def client(channel, _port):
        assert exchange_stub(channel).future(carrying(256), timeout=0.5).exception()
        has_given_up.set()
        return exchange_stub(channel)(carrying(512), timeout=60)

    found = serve_client(client, lambda request: request if has_given_up.is_set() else None)
    assert found == carrying(512)


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


@given(st.lists(st.integers(0, 120), max_size=9))
def test_a_request_is_found_however_its_bytes_and_frames_are_split(cuts):
    message = struct.pack(">?I", False, 5) + b"hello"
    data = b"".join(
        [
            PREFACE,
            frame(SETTINGS, 0, 0),
            frame(HEADERS, 4, 1, b"unread"),
            frame(DATA, 0, 1, message[:3]),
            frame(PING, 0, 0, b"12345678"),
            frame(DATA, 8, 1, b"\x02" + message[3:] + b"\0\0"),
            frame(DATA, 1, 1),
        ]
    )
    connection = http2.Http2Connection()
    bounds = [0, *sorted(cuts), len(data)]
    found = [r for a, b in pairwise(bounds) for r in connection.receive(data[a:b])]
    assert found == [(1, b"hello")]
    assert frame(PING, 1, 0, b"12345678") in connection.output


def test_an_answer_waits_for_the_clients_window():
    connection = http2.Http2Connection()
    narrow = frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 8))
    connection.receive(PREFACE + narrow + frame(HEADERS, 4, 1) + frame(DATA, 1, 1, bytes(5)))
    connection.answer(1, b"abcdef")
    assert connection.output.endswith(frame(DATA, 0, 1, b"\0\0\0\0\x06abc"))
    connection.output.clear()
    connection.receive(frame(WINDOW, 0, 1, struct.pack(">I", 100)))
    assert connection.output.startswith(frame(DATA, 0, 1, b"def"))


FRAMES = st.builds(
    frame, st.integers(0, 10), st.integers(0, 15), st.integers(0, 3), st.binary(max_size=12)
)


@given(st.lists(FRAMES | st.just(frame(DATA, 1, 1, bytes(5))) | st.just(frame(HEADERS, 4, 1))))
def test_any_frames_are_refused_or_answered_in_whole_frames(frames):
    connection = http2.Http2Connection()
    with suppress(ProtocolError):
        for stream, _ in connection.receive(PREFACE + b"".join(frames)):
            connection.answer(stream, b"answer")
    end = 0
    while end < len(connection.output):
        end += 9 + int.from_bytes(connection.output[end : end + 3])
    assert end == len(connection.output)


def test_an_answer_that_unity_would_refuse_is_explained(serve_client):
    def client(channel, _port):
        return exchange_stub(channel)(Message(), timeout=60)

    assert serve_client(client, lambda _request: carrying((4 << 20) - 256)).ByteSize() > 4_000_000
    with pytest.raises(CorralError, match=r"4\.0 MiB, and Unity accepts 4.*fewer agents"):
        serve_client(client, lambda _request: carrying(4 << 20))


@pytest.fixture
def on_ipv6():
    try:
        server = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with server:
        yield server.getsockname()[1]


def test_a_port_that_another_program_has_on_ipv6_is_taken(on_ipv6):
    with pytest.raises(AddressUnavailableError, match=rf"\[::1\]:{on_ipv6}: the port is in use"):
        open_port(on_ipv6)


@pytest.mark.usefixtures("on_ipv6")
@pytest.mark.parametrize("host", ["[::1]", "127.0.0.1"])
def test_a_player_is_served_on_both_loopback_addresses(serve_client, host):
    def client(_channel, port):
        with grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            return exchange_stub(channel)(carrying(256), timeout=60)

    assert serve_client(client) == carrying(256)
