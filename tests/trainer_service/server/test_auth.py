"""Tokens and TLS, on the learner's port and on that of the metrics."""

import ssl
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from corral import Client, CorralError
from corral.credentials import read_token
from corral.runtime.listeners import open_listeners
from corral.runtime.spec import NetworkOptions, RunSpec
from tests.support.data import make_spec
from tests.support.in_process import run_settings
from tests.support.knock import all_refused, knock
from tests.support.network import make_certificates
from tests.support.processes import free_port, wait_until
from trainer_service.core.protocol import Delivery, Hello, PlayerStat, Report
from trainer_service.learner.learner import Learner
from trainer_service.restore.start import resolve_start
from trainer_service.runs.run_folder import RunFolder
from trainer_service.server.services import serve
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import TlsIdentity

TOKEN = "open sesame"
HOSTILE = 'a"} 1\ncorral_workers{run="x'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    make_certificates(folder, "127.0.0.1")
    (folder / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    identity = TlsIdentity.read(folder / "cert.pem", folder / "key.pem")
    network = NetworkOptions(Address("127.0.0.1", 0), folder / "token", None, identity, free_port())
    settings = run_settings(folder, options={"inference": True, "run_id": 'r"un'})
    run = RunFolder(folder, "run")
    with open_listeners(RunSpec(settings, network, workers=None), run) as listeners:
        learner = Learner(resolve_start(run, settings), run, [torch.device("cpu")])
        serve(listeners.server, learner, listeners.metrics)
        yield folder, listeners.endpoint, network.metrics_port, learner


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "!"])
def test_a_token_given_on_loopback_guards_every_method_but_health(site, token):
    folder, own, *_ = site
    statuses = knock(LearnerEndpoint(own.address, token, (folder / "ca.pem").read_text()))
    assert all_refused(statuses), statuses


def test_the_token_and_the_runs_own_workers_get_in(site):
    folder, own, *_ = site
    with Client(str(own.address), token=TOKEN, tls_ca=folder / "ca.pem") as client:
        assert client.stats().run_id == 'r"un'
    assert own.token != TOKEN
    (folder / "own.pem").write_text(own.tls_ca)  # Only the server's own, not the authority's.
    credentials = {"token": own.token, "tls_ca": folder / "own.pem", "tls_name": own.tls_name}
    with Client(str(own.address), **credentials) as client:
        assert client.stats().run_id == 'r"un'


def test_each_way_of_not_getting_in_has_its_message(site, tmp_path):
    folder, own, *_ = site
    make_certificates(tmp_path, "127.0.0.1")
    trusting = {"tls_ca": folder / "ca.pem"}
    for credentials, message in [
        ({"token": TOKEN}, "has its own certificate. Give --tls-ca"),
        (trusting, "needs a token"),
        (trusting | {"token": "wrong"}, "refuses this token"),
        (trusting | {"token": TOKEN, "tls_name": "other.test"}, "with --tls-name"),
        ({"token": TOKEN, "tls_ca": tmp_path / "ca.pem"}, "is not trusted"),
        ({"tls_name": "learner.test"}, "needs --tls-ca"),
        ({"tls_ca": folder / "key.pem"}, "holds no certificate"),
    ]:
        with (
            pytest.raises(CorralError, match=message),
            Client(str(own.address), **credentials) as c,
        ):
            c.stats()


def test_a_key_of_another_certificate_is_refused_by_name(site, tmp_path):
    make_certificates(tmp_path, "127.0.0.1")
    with pytest.raises(CorralError, match=r"key\.pem must be the key of the certificate"):
        TlsIdentity.read(site[0] / "cert.pem", tmp_path / "key.pem")


@pytest.mark.parametrize(
    "content", [b"", b"two\nlines", "s\u00e9cret".encode(), "secret".encode("utf-16"), b"x" * 10**6]
)
def test_a_token_file_that_cannot_be_one_is_refused_without_being_quoted(tmp_path, content):
    (path := tmp_path / "t").write_bytes(content)
    with pytest.raises(
        CorralError, match=r"^\S+ must hold one line .* ASCII characters \(not UTF-16\).$"
    ):
        read_token(path)


@pytest.mark.parametrize(
    ("host", "is_loopback"),
    [
        ("127.0.0.9", True),
        ("[::1]", True),
        ("localhost", True),
        ("127.example.com", False),
        ("0.0.0.0", False),
    ],
)
def test_only_real_loopback_counts_as_loopback(host, is_loopback):
    assert Address(host, 1).is_loopback == is_loopback


def test_metrics_need_the_token_and_hostile_names_stay_labels(site):
    folder, _, port, learner = site
    worker = learner.join(Hello((0,), name=HOSTILE))
    spec = make_spec(name='B"\u00e9')
    report = Report((spec,), (Delivery(spec.name, 1007),), stats=(PlayerStat(HOSTILE, 0.5),))
    learner.receive(worker, report)
    wait_until(learner.newest_summaries)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(folder / "ca.pem")
    trusting = HTTPSHandler(context=context)
    opener = build_opener(trusting, ProxyHandler({}))
    url = f"https://127.0.0.1:{port}/metrics"
    with pytest.raises(HTTPError, match="401"):
        opener.open(url)
    with opener.open(Request(url, headers={"Authorization": f"Bearer {TOKEN}"})) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [(s.name, s.labels, s.value) for family in families for s in family.samples]
    labels = {"run": 'r"un', "behavior": 'B"\u00e9'}
    assert ("corral_steps_total", labels, 1007) in samples
    assert ("corral_summary", labels | {"tag": HOSTILE}, 0.5) in samples
    assert [s for s in samples if s[0] == "corral_workers"] == [
        ("corral_workers", {"run": 'r"un'}, 1)
    ]
