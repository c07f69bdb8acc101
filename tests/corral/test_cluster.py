"""`corral submit` and `corral train --ray-address` on a real cluster."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml

from corral.cluster.node_tasks import RESULT_PREFIX
from tests.support.cluster import HEAD, RAY, SECOND, TwoNodes
from tests.support.demos import record_expert
from tests.support.processes import CORRAL, ENDLESS, make_build, tokens_at, wait_until
from trainer_service.runs.metadata import find_checkpoints, read_metadata
from workers.scenes.ball import Ball
from workers.scenes.catalog import SCENES, find_config

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="nodes need Linux"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = TwoNodes(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start_head()
        cluster.start_second()
        (cluster.commands.folder / "endless.yaml").write_text(ENDLESS)
        yield cluster
    finally:
        cluster.close()


def hosts(cluster, learner):
    return sorted(worker["host"] for worker in cluster.ask("workers", learner))


def balancer(entries):
    tilt, position, velocity = np.hsplit(entries.observations[0], 3)
    return (-4 * tilt - position - velocity).clip(-1, 1), np.empty((len(entries), 0), int)


def make_project(folder):
    folder.mkdir()
    record_expert(folder / "my expert.demo", Ball, balancer, episodes=1)
    config = yaml.safe_load(find_config("ball").read_text())
    gail = {"demo_path": str(folder / "my expert.demo"), "strength": 0.001}
    config["behaviors"]["Ball"] |= {
        "max_steps": 10**7,
        "reward_signals": {"extrinsic": {}, "gail": gail},
    }
    (folder / "ball.yaml").write_text(yaml.safe_dump(config))
    return make_build(folder / "My Build", [*CORRAL, "play", "ball"])


def test_a_submitted_job_trains_on_both_nodes_and_its_model_outlives_it(cluster):
    here = cluster.commands.folder
    project = here / "project"
    build = make_project(project)
    submitted = cluster.start(
        *("submit", project / "ball.yaml", "--address", cluster.address, "--env", build),
        *("--num-envs", 2, "--run-id", "big; $(run)", "--seed", 1, "--no-graphics", "--no-wait"),
        *("--torch-device", "cpu", "--learner-resource", f"node:{SECOND}"),
    )
    job_id = submitted.wait_to_say(r"Job: (\S+)")[1]
    shutil.rmtree(project)
    assert submitted.finish() == 0, submitted.output
    port = re.search(r"The learner is at 127.0.0.[23]:(\d+)", submitted.output)[1]
    assert cluster.node_of_learner() == SECOND

    learner = f"localhost:{port}"  # As through a forwarded port, where the token is found too.

    def has_learned():
        ball = cluster.ask("stats", learner)["behaviors"].get("Ball", {})
        return (ball.get("mean_reward") or 0) > SCENES["ball"].target and ball

    ball = wait_until(has_learned)
    assert "Losses/GAIL Loss" in ball["losses"]
    assert hosts(cluster, learner) == [HEAD, SECOND]
    stranger = tokens_at(here / "nobody")
    assert "needs a token" in cluster.run("stats", learner, environ=stranger)[1]
    assert "No corral run answers" in cluster.run("stats", learner, "--plaintext")[1]
    token_file = re.search(r"token is in (.*), where", submitted.output)[1]
    secret = Path(token_file).read_text().strip().partition(".")[2].encode()
    assert not [f for f in cluster.home.rglob("*") if f.is_file() and secret in f.read_bytes()]
    manifests = [file.read_text() for file in cluster.home.rglob("manifest.json")]
    assert manifests
    for manifest in manifests:
        assert "PRIVATE KEY" not in manifest
        assert not json.loads(manifest)["verifier"]["proof_key"]
        assert not Path(json.loads(manifest)["certificate"]["key_file"]).exists()

    assert "Stopped Ball at step" in cluster.succeed("stop", learner)
    cluster.succeed("pull", job_id, "--address", cluster.address, "--output", "fetched")
    fetched = here / "fetched/Ball.onnx"
    onnx.checker.check_model(fetched)
    assert fetched.read_bytes() == (cluster.home / "results/big; $(run)/Ball.onnx").read_bytes()


def test_a_job_says_what_it_waits_for_trains_meanwhile_and_saves_when_ray_stops_it(cluster):
    submitted = cluster.start(
        *("submit", "endless.yaml", "--address", cluster.address, "--env", "builtin:ball"),
        *("--num-envs", 3, "--learner-resource", f"node:{HEAD}", "--run-id", "crowded"),
    )
    job_id = submitted.wait_to_say(r"Job: (\S+)")[1]
    submitted.wait_to_say("The learner is at")
    assert cluster.node_of_learner() == HEAD
    submitted.wait_to_say("1 of 3 workers have no place yet. One needs 1 CPU .* has 0 CPU free")
    submitted.wait_to_say(r"Step: 2000\.")
    cluster.succeed("job", "stop", job_id, "--address", cluster.address, program=RAY)
    assert submitted.finish() == 0, submitted.output

    cluster.succeed("pull", "crowded", "--address", cluster.address, "--all", "--output", "whole")
    checkpoint = find_checkpoints(cluster.commands.folder / "whole/Ball")[-1]
    assert read_metadata(checkpoint).step >= 2000
    logs = list(cluster.home.glob("ray/session_2*/logs/job-driver-corral-send-*.log"))
    assert {RESULT_PREFIX in log.read_text() for log in logs} == {False}, (
        "a pull leaves no copy there"
    )

    again = cluster.start(
        *("submit", "--address", cluster.address, "--run-id", "crowded", "--resume"),
        *("--set", "default_settings.max_steps=1"),
    )
    assert again.finish() == 0, again.output
    assert "Changed in the settings of Ball: max_steps from 1000000000 to 1." in again.output


def test_a_learner_that_has_no_place_is_refused_or_reported(cluster):
    line = "submit", "endless.yaml", "--address", cluster.address, "--env", "builtin:ball"
    line += "--learner-resource", "accelerator_type:H9"
    code, output = cluster.run(*line)
    assert code == 1
    assert re.search(f"Error: No node has accelerator_type:H9 .* node:{SECOND}", output)
    submitted = cluster.start(*line, "--wait-for-node")
    submitted.wait_to_say("is waiting for a node with accelerator_type:H9")
    submitted.press_ctrl_c()
    assert (submitted.finish(), "before the run was submitted" in submitted.output) == (1, True)
    submitted = cluster.start(*line, "--wait-for-node", "--plaintext")  # It needs no key.
    submitted.wait_to_say("is waiting for a node with accelerator_type:H9")
    submitted.press_ctrl_c()
    assert (submitted.finish(), "The job goes on" in submitted.output) == (0, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU must be unusable")
def test_a_reserved_gpu_must_work_and_exist(cluster):
    line = "submit", "endless.yaml", "--address", cluster.address, "--env", "builtin:ball"
    code, output = cluster.run(*line, "--run-id", "gpu")
    assert (code, "'cuda'" in output, f"torch {torch.__version__}" in output) == (1, True, True)
    assert "No node has 2 GPUs" in cluster.run(*line, "--torch-device", "cuda:1")[1]


def test_a_wrong_ray_token_is_named(cluster):
    code, output = cluster.run(
        "pull", "big", "--address", cluster.address, environ={"RAY_AUTH_TOKEN": "wrong"}
    )
    assert (code, output.startswith("Error: The Ray cluster at")) == (1, True), output
    assert "token" in output


def test_train_on_a_cluster_waits_while_its_only_node_is_gone(cluster):
    started = cluster.start(
        *("train", "endless.yaml", "--env", "builtin:ball", "--run-id", "direct"),
        *("--ray-address", cluster.head_address, "--gpus-per-env", 1, "--cpus-per-env", 0),
    )
    learner = started.address("direct")
    started.wait_to_say(r"Step: 1000\.")
    assert hosts(cluster, learner) == [SECOND]

    cluster.lose_second()
    started.wait_to_say("The run waits for a worker")
    stalled = cluster.ask("stats", learner)
    assert stalled["state"] == "waiting"
    cluster.start_second()
    step = stalled["behaviors"]["Ball"]["step"] // 1000 * 1000 + 3000
    started.wait_to_say(rf"Step: {step}\.")
    assert [worker["restarts"] for worker in cluster.ask("workers", learner)] == [1]
    cluster.succeed("stop", learner)
    assert started.finish() == 0, started.output
