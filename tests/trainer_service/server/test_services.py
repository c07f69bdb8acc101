from contextlib import ExitStack, closing

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.data import make_fragment, make_spec
from tests.support.in_process import run_settings, running
from trainer_service.core.protocol import Delivery, Hello, Report
from trainer_service.messages.generated.learner_pb2_grpc import LearnerStub
from trainer_service.messages.worker_messages import encode_request
from trainer_service.server.port import listening
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import (
    MAX_MESSAGE_BYTES,
    AddressUnavailableError,
    LearnerEndpoint,
    open_channel,
)
from workers.link import LearnerLink
from workers.scenes.catalog import SCENES

GET_STATS = "/corral.v1.Control/GetStats"
ROLLOUT = "/corral.v1.Learner/Rollout"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = run_settings(tmp_path_factory.mktemp("services"), behavior={"max_steps": 10**9})
    with running(settings) as run:
        run.wait_for(lambda: (stats := run.behavior("Ferry")) and stats.policy_version > 2)
        yield run


def test_get_stats_describes_the_run_and_its_ledger_always_balances(run):
    with run.client() as client:
        answers = [client.stats() for _ in range(30)]
    for stats in answers:
        ferry = stats.behaviors["Ferry"]
        ledger = stats.behaviors["Ferry"].ledger
        assert (stats.run_id, stats.state, stats.history) == ("ppo", "training", [])
        assert ledger.decisions == ledger.trained + ledger.buffered >= ferry.step > 0
        assert set(ferry.losses) == {"Losses/Policy Loss", "Losses/Value Loss"}
        assert -1 < ferry.mean_reward < 1 < ferry.episode_length <= 40
        assert ferry.steps_per_s > 0
        assert 0 <= ferry.lag < 4


def test_a_cursor_continues_the_history_without_gap_or_repeat(run):
    with run.client() as client:
        first = client.stats(cursor=0)
        later = run.wait_for(lambda: client.stats(first.cursor).history)
    steps = [summary.step for summary in first.history + later]
    assert steps == [1000 * (n + 1) for n in range(len(steps))]


def test_health_and_reflection_serve_generic_clients(run):
    with open_channel(LearnerEndpoint(run.address)) as channel:
        for service in ("", "corral.v1.Control"):
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"corral.v1.Control", "corral.v1.Learner"} < set(database.get_services())
        control = DescriptorPool(database).FindServiceByName("corral.v1.Control")
        assert {"GetStats", "Stop"} < {method.name for method in control.methods}


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([Hello((5,), protocol_version=99)], "speaks protocol 99"),
        ([Report()], "must open with a hello"),
        (
            [Hello((5,)), Report((make_spec(name="Ferry"),))],
            r"sensor 0 .* is \[1\], not \[3\]; sensor 1 .* is absent, not \[2\]",
        ),
    ],
)
def test_an_unfit_worker_is_refused_and_the_run_goes_on(run, messages, reason):
    with (
        open_channel(LearnerEndpoint(run.address)) as channel,
        pytest.raises(grpc.RpcError, match=reason),
    ):
        list(LearnerStub(channel).Rollout(map(encode_request, messages)))
    assert not run.learner.outcome.is_over.is_set()


def test_open_streams_do_not_starve_the_stats(run):
    with ExitStack() as stack, run.client() as client:
        for number in range(1, 81):
            stack.enter_context(
                closing(LearnerLink(LearnerEndpoint(run.address), Hello((number,)), lambda: None))
            )
        assert run.wait_for(lambda: client.stats().workers == 81)


def test_the_client_ignores_a_proxy_for_loopback(run, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy", raising=False)
    with run.client() as client:
        assert client.stats().state == "training"


def test_a_runs_own_workers_ignore_a_proxy_for_any_address(monkeypatch):
    options = []
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda _address, given: options.append(dict(given))
    )
    for is_direct in (False, True):
        open_channel(LearnerEndpoint(Address("learner.test", 1), is_direct=is_direct))
    assert [each.get("grpc.enable_http_proxy") for each in options] == [None, 0]


def test_two_learners_never_share_a_port(run):
    with pytest.raises(AddressUnavailableError, match="in use"), listening(run.address):
        pass
    with listening(run.address, or_any_port=True) as (_, address):
        assert address.port != run.address.port


def huge_spec():
    return make_spec(sensors=[1 << 24], name="Huge")


def poisoned():
    spec = SCENES["ferry"].spec
    return Report((spec,), (Delivery("Ferry", 1, make_fragment([0], spec, obs_0=float("nan"))),))


@pytest.mark.parametrize(
    ("method", "make_messages", "code"),
    [
        (GET_STATS, lambda: [b"\xff" * 9], "INTERNAL"),
        (GET_STATS, lambda: [bytes(MAX_MESSAGE_BYTES + 1)], "RESOURCE_EXHAUSTED"),
        (ROLLOUT, lambda: [b"\xff" * 9], "INTERNAL"),
        (ROLLOUT, lambda: [Hello((5,)), b"\xff" * 9], "INTERNAL"),
        (ROLLOUT, lambda: [Hello(tuple(range(5000)))], "FAILED_PRECONDITION"),
        (ROLLOUT, lambda: [Hello((5,)), Report((huge_spec(),))], "FAILED_PRECONDITION"),
        (ROLLOUT, lambda: [Hello((5,)), poisoned()], "FAILED_PRECONDITION"),
    ],
    ids=["noise", "oversized", "noise for a hello", "later noise", "players", "sensor", "NaN"],
)
def test_a_bad_message_is_refused_to_its_sender_alone(run, method, make_messages, code):
    wire = [
        each if isinstance(each, bytes) else encode_request(each).SerializeToString()
        for each in make_messages()
    ]
    with (
        grpc.insecure_channel(str(run.address), [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        list(channel.stream_stream(method)(iter(wire), timeout=60))
    assert refusal.value.code().name == code
    version = run.behavior("Ferry").policy_version
    run.wait_for(lambda: run.behavior("Ferry").policy_version > version + 1)
    assert "rolled_back" not in run.behavior("Ferry").ledger.discarded
