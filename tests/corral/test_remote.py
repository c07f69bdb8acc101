"""`corral learner`, `corral worker` and the commands that steer a run, as real processes."""

import json
import socket
import stat
import sys
from pathlib import Path

import pytest

from corral import Client, CorralError
from corral.client import NoAnswerError
from tests.support.knock import all_refused
from tests.support.network import Namespace, can_isolate, make_certificates
from tests.support.player import read_diary
from tests.support.processes import (
    ENDLESS,
    PLAY_BALL,
    ROOT,
    TEST_PLAYER,
    free_port,
    make_build,
    python,
    wait_until,
)
from trainer_service.server.port import listening
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import GENERATED_HOST, TlsIdentity, ca_certificate
from trainer_service.transport.tokens import TokenVerifier
from workers.scenes.catalog import SCENES, find_config

pytestmark = pytest.mark.many_commands


def test_players_and_workers_come_and_go_while_the_learner_stays(commands, tmp_path):
    (tmp_path / "early.yaml").write_text(
        ENDLESS.replace("default_settings:", "behaviors:\n Early:")
    )
    address = f"127.0.0.1:{free_port()}"
    port = free_port()
    waiting = commands.start("worker", "--learner", address, "--base-port", port)
    waiting.wait_to_say("Trying again until it answers")
    learner = commands.start("learner", "early.yaml", "--listen", address, "--time-scale", 7)
    waiting.wait_to_say(f"Listening on port {port}")
    run = "results/ppo"
    assert "wind is set to -3" in commands.succeed("set", run, "wind", "-3")

    with learner.client("ppo") as client:
        for number in range(2):
            before = client.stats().behaviors.get("Early")
            flags = "--mlagents-port", port, "-logFile", tmp_path / f"Player-{number}.log"
            player = commands.start(*flags, program=TEST_PLAYER, environ={"PYTHONPATH": str(ROOT)})
            learner.wait_for(
                lambda before=before: (
                    (now := client.stats().behaviors.get("Early"))
                    and now.policy_version > (before.policy_version + 1 if before else 0)
                )
            )
            player.press_ctrl_c()
            assert player.finish() == 0
            learner.wait_for(lambda: not client.workers()[0].players[0].connected)
        first, second = (read_diary(tmp_path, number) for number in range(2))
        assert first[0]["seed"] != second[0]["seed"]
        assert first[1]["parameters"]["wind"][:2] == ["constant", [-3]], "before its first step"

        code, output = commands.run("worker", "--learner", address, "--env", "builtin:ball")
        assert code == 1
        assert "refused this worker. The environment has a behavior named 'Ball'" in output
        broken = make_build(tmp_path, python("raise SystemExit(1)"))
        code, output = commands.run(
            "worker", "--learner", run, "--env", broken, "--log-dir", "logs"
        )
        assert (code, "exited with code 1 before its first step" in output) == (1, True), output
        assert client.stats().state == "waiting", "the only worker has no player"
        refused, failed = (trouble.reason for trouble in client.stats().troubles)
        assert "has a behavior named 'Ball'" in refused
        assert "exited with code 1" in failed

    assert "player 0: not connected" in commands.succeed("workers", run)
    slow = commands.start(
        *flags, "--slow", 1, program=TEST_PLAYER, environ={"PYTHONPATH": str(ROOT)}
    )
    learner.wait_for(lambda: "not connected" not in commands.succeed("workers", run))
    assert "Stopped Early at step" in commands.succeed("stop", run)
    assert (learner.finish(), waiting.finish(), slow.finish()) == (0, 0, 0), "it was told to quit"
    assert learner.output.count("cannot go on") == 2
    assert json.loads(commands.succeed("stats", run, "--json"))["state"] == "stopped"
    assert "No run is live" in commands.run("pause", run)[1]


def test_a_worker_joins_a_run_of_train_and_every_command_steers_it(commands, tmp_path):
    (tmp_path / "endless.yaml").write_text(ENDLESS)
    commands.environ["CORRAL_TOKEN"] = "hunter2"
    env = "--env", "builtin:ball"
    trainer = commands.start("train", "endless.yaml", *env, "--num-workers", 0, "--auto-resume")
    run = trainer.address("ppo")
    assert "needs a token" in commands.run("stats", run, environ={"CORRAL_TOKEN": ""})[1]
    commands.succeed("pause", run)
    guest = commands.start("worker", "--learner", run, *env, "--num-envs", 2)
    with trainer.client("ppo", token="hunter2") as client:
        trainer.wait_for(
            lambda: len(found := client.workers()) == 2 and found[1].players[0].connected
        )
        assert client.workers()[1].players[0].steps == 0, "a pause holds for those who join later"
        commands.succeed("resume", run)
        trainer.wait_for(lambda: all(player.steps for player in client.workers()[1].players))
        watcher = commands.start(
            "watch", run, "--interval", 0.2, environ={"PYTHONIOENCODING": "utf-8"}
        )
        watcher.wait_to_say(r"(?s)Ball  step [\d,]+ .*Limited by .*█")
        guest.press_ctrl_c()
        assert guest.finish() == 0
        assert (client.stats().state, client.stats().workers) == ("training", 1)

    assert "Saved Ball at step" in commands.succeed("checkpoint", run)
    assert commands.succeed("pull", run, "--output", "models") == f"{Path('models/Ball.onnx')}\n"
    assert "is not empty" in commands.run("pull", run, "--all", "--output", "models")[1]
    commands.succeed("stop", run)
    assert (trainer.finish(), watcher.finish()) == (0, 0)

    again = commands.start("learner", "endless.yaml", "--auto-resume")
    commands.start("worker", "--learner", again.address("ppo"), *env)
    again.wait_to_say(r"Resuming Ball from step [1-9]")


def test_a_worker_on_another_machine_trains_over_tls_with_a_token(commands, tmp_path):
    if not can_isolate():
        pytest.skip("this needs ip, nsenter and the right to make network namespaces")
    server = Namespace(commands)
    desktop = Namespace(commands, beside=server)
    server.wire("10.9.0.1", desktop, "10.9.0.2")
    make_certificates(tmp_path, "10.9.0.1")
    learner = commands.start(
        *("learner", find_config("ball"), "--listen", "0.0.0.0:7600", "--seed", 1),
        *("--tls-cert", "cert.pem", "--tls-key", "key.pem"),
        *("--target-reward", SCENES["ball"].target),
        prefix=server.prefix,
    )
    token_file = Path(learner.wait_to_say("pass a copy of (.*) as --token-file")[1])
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    learner.wait_to_say("The learner is at")

    environ = {
        "XDG_CONFIG_HOME": str(tmp_path / "desktop"),
        "PYTHONPATH": str(ROOT),
        "no_proxy": "*",
    }
    there = {"prefix": desktop.prefix, "environ": environ}
    for token in ((), ("wrong",)):
        knock = [sys.executable, "-m", "tests.support.knock"]
        output = commands.succeed("10.9.0.1:7600", "ca.pem", *token, program=knock, **there)
        assert all_refused(json.loads(output)), output

    joining = "worker", "--learner", "10.9.0.1:7600", "--env", "builtin:ball", "--tls-ca", "ca.pem"
    assert "needs a token" in commands.run(*joining, **there)[1]
    worker = commands.start(*joining, "--token-file", token_file, **there)
    assert (worker.finish(), learner.finish()) == (0, 0), worker.output
    stats = json.loads(commands.succeed("stats", "results/ppo", "--json"))
    assert stats["state"] == "finished"
    assert stats["behaviors"]["Ball"]["reached_target"]

    secret = token_file.read_bytes().strip().partition(b".")[2]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and secret in path.read_bytes()
    ]


def test_a_launched_player_never_sees_the_token(commands, tmp_path):
    (tmp_path / "short.yaml").write_text(ENDLESS.replace("1e9", "100"))
    build = make_build(
        tmp_path,
        python(f"import os; open('seen', 'w').write(ascii(dict(os.environ)))\n{PLAY_BALL}"),
    )
    line = "train", "short.yaml", "--env", build, "--num-workers", 0
    commands.succeed(*line, environ={"CORRAL_TOKEN": "hunter2"})
    seen = (tmp_path / "seen").read_text()
    assert ("CORRAL_TEST_MARK" in seen, "hunter2" in seen) == (True, False)


def test_train_does_without_a_ray_that_fails_to_start(commands, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/ray.py").write_text("raise ImportError('no Ray today')")
    (tmp_path / "short.yaml").write_text(ENDLESS.replace("1e9", "2000"))
    output = commands.succeed(
        "train",
        "short.yaml",
        "--env",
        "builtin:ball",
        environ={"PYTHONPATH": str(tmp_path / "broken")},
    )
    assert "[WARNING] Starting Ray failed" in output
    assert (tmp_path / "results/ppo/Ball.onnx").exists()
    wait_until(lambda: not commands.leftovers())


def test_a_host_name_that_does_not_resolve_is_named(monkeypatch):
    def fail(*_arguments):
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(CorralError, match=r"Cannot find the host 'learnr\.invalid'"):
        Client("learnr.invalid:7600").stats()


def test_a_learner_that_starts_to_answer_just_after_the_discovery_is_tried_again(monkeypatch):
    identity = TlsIdentity.generate("a token")
    verifier = TokenVerifier.for_token("a token")
    with listening(Address("127.0.0.1", 0), verifier, identity) as (server, address):
        server.start()
        # What the discovery gives for another machine's port that has shown no certificate.
        untrusting = LearnerEndpoint(address, None, ca_certificate("another"), GENERATED_HOST)
        monkeypatch.setattr("corral.client.discover_endpoint", lambda *_: untrusting)
        with pytest.raises(NoAnswerError, match="is starting"):
            Client(str(address)).stats()
