"""With no flag, nothing is deleted, published or left open to others."""

import shutil
import socket
import ssl
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from corral import Client, CorralError
from tests.support.demos import record_expert
from tests.support.knock import knock
from tests.support.lamps import QUICK, lamps
from tests.support.network import Namespace, can_isolate
from tests.support.processes import (
    ENDLESS,
    IS_WINDOWS,
    PLAY_BALL,
    ROOT,
    free_port,
    home_at,
    make_build,
    python,
    tokens_at,
)
from tests.support.results import contents, stale_models
from trainer_service.config.run import RunSettings
from trainer_service.runs import replacement
from trainer_service.runs.run_folder import RunFolder
from trainer_service.server.metrics import serving_metrics
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import TlsIdentity, ca_certificate
from trainer_service.transport.tokens import TokenVerifier
from workers.scenes.ball import Ball

pytestmark = pytest.mark.many_commands

STORED = ROOT / "tests/fixtures/format-2"
USERS_OWN = (
    *("notes.txt", "Lamp/Lamp-keep.safetensors", "keep/checkpoint.pt"),
    *("Good.onnx", "Good/Lamp-5.safetensors", "Good/events.out.tfevents.1"),  # a copy of Lamp
)


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, run := tmp_path / "results/ppo")
    for name in (*USERS_OWN, "Lamp/Lamp-7.pt"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    return run


def test_only_the_flag_replaces_a_run_and_only_what_a_trainer_wrote(commands, tmp_path, stored):
    (tmp_path / "c.yaml").write_text(QUICK + "checkpoint_settings: {force: true}")
    line = ("train", "c.yaml", *lamps(tmp_path, "Mate"))
    before = contents(stored)
    for words in ((), ("--set", "checkpoint_settings.force=true")):
        code, output = commands.run(*line, *words)
        assert (code, "Only the flag --force replaces a run" in output) == (1, True), output
    assert contents(stored) == before
    commands.succeed(*line, "--force")
    left = {name for name in contents(stored) if not name.startswith("Mate")}
    assert left == {*USERS_OWN, "configuration.yaml", "result.json", "stats.csv"}
    assert b"Lamp" not in (stored / "stats.csv").read_bytes()
    assert "Connected to Mate" in (stored / "run_logs/learner.log").read_text()


@pytest.mark.parametrize(
    "fault", [PermissionError(13, "In use"), "killed"], ids=["refused", "killed"]
)
def test_a_replacement_that_stops_halfway_leaves_the_run_whole(stored, monkeypatch, fault):
    settings = RunSettings(checkpoint_settings={"results_dir": stored.parent, "force": True})
    folder = RunFolder.at(stored)
    before = contents(stored)
    replace = Path.replace

    def fail_at_the_table(source, target):
        if source == folder.stats_csv:
            raise KeyboardInterrupt if fault == "killed" else fault
        return replace(source, target)

    with folder.claim(settings.checkpoint_settings), monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_at_the_table)
        if fault == "killed":
            patch.setattr(replacement, "recover", lambda _run: None)
        with pytest.raises((CorralError, KeyboardInterrupt)):
            folder.begin(settings)
        assert (contents(stored) == before) == (fault != "killed")
    with folder.claim(settings.checkpoint_settings.model_copy(update={"resume": True})):
        after = contents(stored)
    assert {name: after[name] for name in before} == before


def get_metrics(connection, **headers):
    connection.request("GET", "/metrics", headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_on_loopback_others_may_only_read_and_the_owner_needs_no_flag(commands, tmp_path):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    port = free_port()
    name = "red" if IS_WINDOWS else "red\x1b[31m"
    learner = commands.start("learner", "c.yaml", "--metrics-port", port, "--run-id", name)
    address = learner.address(name)
    stranger = tokens_at(tmp_path / "stranger")
    statuses = knock(LearnerEndpoint(Address.parse(address))).items()
    opened = {
        method.rpartition("/")[2] for method, status in statuses if status != "UNAUTHENTICATED"
    }
    assert opened == {"GetStats", "ListWorkers", "Check", "Watch", "ServerReflectionInfo"}
    commands.succeed("stats", address, environ=stranger)
    for words in (("stop", address), ("worker", "--learner", address, "--env", "builtin:ball")):
        assert "needs a token" in commands.run(*words, environ=stranger)[1]

    status, body = get_metrics(HTTPConnection("127.0.0.1", port))
    assert (status, b"corral_workers" in body, b"\x1b" in body) == (200, True, False)
    assert get_metrics(HTTPConnection("127.0.0.1", port), Host="evil.test:80")[0] == 401

    worker = commands.start("worker", "--learner", address, "--env", "builtin:ball")
    with Client(address) as client:
        learner.wait_for(lambda: client.stats().behaviors)
        assert "Ball" in client.stop()
    assert (learner.finish(), worker.finish()) == (0, 0)


def test_a_folder_reaches_its_own_run_or_none(commands, tmp_path, stored):
    (tmp_path / "c.yaml").write_text(ENDLESS)
    live = commands.start("learner", "c.yaml", "--run-id", "live")
    address = live.address("live")
    (stored / "run_logs/address").write_text(address)
    (stored / "run_logs/owner").write_text('["another-host", "0123"]')
    code, output = commands.run("stop", stored)
    assert (code, "Another run now has its port" in output) == (1, True), output
    commands.succeed("stop", "results/live")
    assert live.finish() == 0


@pytest.mark.parametrize("given", [None, "open sesame"], ids=["generated", "given"])
def test_beyond_loopback_the_token_alone_encrypts_and_verifies(commands, tmp_path, given):
    if not can_isolate():
        pytest.skip("this needs ip, nsenter and the right to make network namespaces")
    server = Namespace(commands)
    desktop = Namespace(commands, beside=server)
    server.wire("10.9.0.1", desktop, "10.9.0.2")
    (tmp_path / "c.yaml").write_text(QUICK)
    environ = {"no_proxy": "*", "CORRAL_TOKEN": given or ""}
    line = "learner", "c.yaml", "--listen", "0.0.0.0:7600"
    learner = commands.start(*line, prefix=server.prefix, environ=environ)
    learner.wait_to_say("The learner is at")
    commands.succeed("pause", "results/ppo", prefix=server.prefix, environ=environ)
    commands.succeed("resume", "10.9.0.1:7600", prefix=desktop.prefix, environ=environ)

    def from_the_desktop(*words, token):
        own = environ | {"XDG_CONFIG_HOME": str(tmp_path / "desktop"), "CORRAL_TOKEN": token}
        return commands.run(*words, prefix=desktop.prefix, environ=own)

    token = given or Path(learner.wait_to_say("a copy of (.*) as --token-file")[1]).read_text()
    stats = "stats", "10.9.0.1:7600"
    assert "needs a token" in from_the_desktop(*stats, token="")[1]
    assert "does not match this token" in from_the_desktop(*stats, token="wrong")[1]
    assert "No corral run answers" in from_the_desktop(*stats, "--plaintext", token=token)[1]
    joining = "worker", "--learner", "10.9.0.1:7600", "--env", "builtin:ball"
    assert (from_the_desktop(*joining, token=token)[0], learner.finish()) == (0, 0)

    plain = commands.start(*line, "--resume", "--plaintext", prefix=server.prefix, environ=environ)
    plain.wait_to_say("The learner is at .* --plaintext")
    assert "started with --plaintext" in from_the_desktop("stop", stats[1], token=token)[1]
    assert from_the_desktop("stop", stats[1], "--plaintext", token=token)[0] == 0


def test_metrics_are_verified_with_the_authority_of_the_token():
    port = free_port()
    identity = TlsIdentity.generate("open sesame")
    context = ssl.create_default_context(cadata=ca_certificate("open sesame"))
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with serving_metrics(
        Address("127.0.0.1", port), TokenVerifier.for_token("open sesame"), identity
    ):
        connection = HTTPConnection("127.0.0.1", port)
        plain = socket.create_connection(("127.0.0.1", port))
        connection.sock = context.wrap_socket(plain, server_hostname="corral")
        assert get_metrics(connection, Authorization="Bearer open sesame")[0] == 200


def test_a_public_copy_holds_no_path_argument_or_host_and_still_resumes(commands, tmp_path):
    home = tmp_path / "canary-home"
    home.mkdir()
    idle = np.zeros((Ball.agents_per_area, 2)), np.zeros((Ball.agents_per_area, 0), int)
    demo = record_expert(home / "x.demo", Ball, lambda _entries: idle, episodes=1)
    (tmp_path / "c.yaml").write_text(
        QUICK + f"  behavioral_cloning: {{demo_path: {demo}}}\n"
        "  reward_signals: {extrinsic: {}, gail: {demo_path: ~/x.demo}}"
    )
    build = make_build(home, python(PLAY_BALL))
    line = "train", "c.yaml", "--env", build, "--num-workers", 0, "--results-dir", home / "results"
    commands.succeed(*line, "--env-args", "canary-argument", environ=home_at(home))
    run = home / "results/ppo"
    (events,) = run.glob("Ball/events*")
    events.rename(events.with_name("events.out.tfevents.1.canary-host.1"))
    assert sum(b"canary" in content for content in contents(run).values()) >= 3

    commands.succeed("push", run, "--dry-run", "results/copy", environ=home_at(home))
    copy = contents(tmp_path / "results/copy", without="")
    assert not [name for name, content in copy.items() if b"canary" in name.encode() + content]
    assert copy["Ball.onnx"] == (run / "Ball.onnx").read_bytes()
    assert any(b"Losses/Value Loss" in copy[name] for name in copy if "tfevents" in name)
    assert "is not empty" in commands.run("push", run, "--dry-run", "results/copy")[1]
    shutil.copy(demo, tmp_path)
    resume = "--run-id", "copy", "--resume", "--env", "builtin:ball", "--num-workers", 0
    assert "Resuming Ball from step 2" in commands.succeed("train", *resume)
    assert not stale_models(tmp_path / "results/copy")
