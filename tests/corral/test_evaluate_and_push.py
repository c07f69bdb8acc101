"""`evaluate` and `push`, on the results of real runs."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from corral.cli.commands.evaluate import _choose_model
from corral.cli.playing import play_until
from tests.support.data import make_spec
from tests.support.in_process import shipped_settings, train
from tests.support.processes import CORRAL, ROOT, make_build, python
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, Reply
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.evaluation.confidence import estimate
from workers.evaluation.evaluator import Evaluator
from workers.rollout.episodes import EpisodeTracker
from workers.scenes import catalog
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

THEIRS = ROOT / "tests/fixtures/mlagents"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = shipped_settings(
        tmp_path_factory.mktemp("run"), "builtin:ferry", {"max_steps": 40_000}
    )
    return train(settings).folder.path


def evaluate(commands, *arguments):
    output = commands.succeed("evaluate", *arguments, "--json", "--seed", 1)
    return json.loads(output[output.index("[\n") :])


def test_a_run_is_played_in_its_last_lesson_and_a_file_as_it_is(commands, run, tmp_path):
    build = make_build(tmp_path, [*CORRAL, "play", "ferry"])
    (last,) = evaluate(commands, run, "--env", build, "--episodes", 50, "--num-envs", 2)
    assert (last["behavior"], last["return"]["samples"]) == ("Ferry", 50)
    assert 0.7 < last["return"]["low"] < last["return"]["mean"] < last["return"]["high"]

    near = "--env", "builtin:ferry", "--set", "environment_parameters.distance=0.1"
    (best,) = evaluate(commands, run, *near, "--best", "--deterministic")
    assert best["model"] == str(run / "Ferry-best.onnx")
    assert best["length"]["mean"] < 2 < last["length"]["mean"]
    (untrained,) = evaluate(commands, THEIRS / "Ferry.onnx", "--env", "builtin:ferry")
    assert untrained["return"]["high"] < 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Visual.onnx", "takes {'obs_0': [3, 20, 24]"),
        ("cases.json", "is not an ONNX model"),
        ("Ferry", "has no model"),
        ("Ferry/checkpoint.pt", "is a checkpoint"),
    ],
)
def test_what_cannot_play_the_scene_is_refused(commands, source, message):
    code, output = commands.run("evaluate", THEIRS / source, "--env", "builtin:ferry")
    assert (code, message in output) == (1, True), output


def test_a_behavior_gets_the_model_of_its_very_name_before_one_that_only_ends_otherwise():
    models = [SimpleNamespace(path=Path(f"{name}.onnx")) for name in ("Bot-2", "Bot", "Cat-best")]
    chosen = [_choose_model(models, make_spec(name=name)) for name in ("Bot-2", "Bot", "Cat")]
    assert chosen == models
    with pytest.raises(CorralError, match="no model is named after it"):
        _choose_model(models, make_spec(name="Dog"))
    with pytest.raises(CorralError, match="Evaluate one at a time"):
        _choose_model(models * 2, make_spec(name="Bot"))


def test_each_group_counts_once_however_many_of_it_were_left():
    simulation, tally = Simulation(catalog.SCENES["drawbridge"], seed=0), EpisodeTracker()
    ((brain, entries),) = simulation.step(Reply(reset=True)).decisions.items()
    tally.add_decisions(0, entries, 0)
    all_pull = Actions(None, np.ones((len(entries), 1), int))
    tally.add_endings(0, simulation.step(Reply({brain: all_pull})).endings[brain])
    assert [each.group_reward for each in tally.drain()] == [0, None, None] * 8


def test_ctrl_c_ends_the_wait_and_the_players(commands, run, tmp_path):
    build = make_build(tmp_path, python("import time; open('player.log', 'w'); time.sleep(999)"))
    started = commands.start("evaluate", run, "--env", build)
    started.wait_for((tmp_path / "player.log").exists)
    started.press_ctrl_c()
    assert (started.finish(), "No episode has finished" in started.output) == (1, True)
    assert not commands.leftovers()


class Lottery(Scene):
    """Agent n's episodes last n + 1 steps, and each step earns 1."""

    spec = BehaviorSpec("Lottery", (ObservationSpec("", (1,)),), ActionSpec(1))
    agents_per_area, max_episode_steps = 10, 99

    def restart(self, agents):
        self.ages = np.where(np.isin(np.arange(10), agents), 0, getattr(self, "ages", 0))

    def observe(self):
        return (self.ages[:, None],)

    def advance(self, actions):
        self.ages += 1
        return np.ones(10), self.ages > np.arange(10)


class Still:
    memory_size = 0

    def check(self, spec):
        pass

    def act(self, entries, memory):
        return Actions(entries.observations[0], None), memory


def test_the_episodes_that_count_are_the_first_to_begin(tmp_path, monkeypatch):
    settings = shipped_settings(tmp_path, "builtin:ball")
    monkeypatch.setitem(catalog.SCENES, "ball", Lottery)
    trial = Evaluator(lambda _spec: Still(), 11, print)
    play_until(lambda: trial.is_complete, trial.step, settings, {})
    finished = trial.by_brain[Brain("Lottery")].finished
    assert [each.reward for each in finished] == [1, 1, *range(2, 11)]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (6, 2.571), (30, 2.045), (100_000, 1.960)])
def test_the_interval_is_students(count, t):
    found = estimate([4.0, 6.0] * (count // 2))
    assert (5 - found.low, found.high - 5) == pytest.approx([t / (count - 1) ** 0.5] * 2, rel=1e-3)


@pytest.fixture
def hub():
    """As much of the Hub as a commit of small files takes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
            if self.path == "/api/repos/create":
                server.created, answer = json.loads(body), {"url": f"{address}/me/ferry"}
            elif "/preupload/" in self.path:
                regular = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [each | regular for each in json.loads(body)["files"]]}
            elif self.path == "/api/models/me/ferry/commit/main":
                for each in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                    if "content" in each:
                        server.files[each["path"]] = base64.b64decode(each["content"])
                    else:
                        del server.files[each["path"]]
                answer = {"commitUrl": f"{address}/me/ferry/commit/1", "commitOid": "1"}
            self.answer(answer)

        def do_GET(self):
            self.answer([{"type": "file", "path": n, "size": 1, "oid": "1"} for n in server.files])

        def answer(self, answer):
            is_known = self.headers["Authorization"] == "Bearer secret"
            self.send_response(200 if is_known else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = address = f"http://127.0.0.1:{server.server_port}"
        earlier = (
            "Ferry/Ferry-999999.safetensors",
            "Old.onnx",
            "Old/Old-5.onnx",
            "replay.mp4",
            "a.onnx",
        )
        server.files = dict.fromkeys(earlier, b"earlier")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_run_is_pushed_with_mlagents_tags_and_without_what_is_private(
    commands, run, hub, tmp_path
):
    shutil.copytree(run, folder := tmp_path / "run")
    (folder / "mlagents-backup-1").mkdir()
    for private in (
        "mlagents-backup-1/Ferry-best.onnx",
        "token",
        "run_logs/Player-0.log",
        "Ferry/replay.npz",
    ):
        (folder / private).write_text("private")
    environ = {
        "HF_ENDPOINT": hub.address,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    push = "push", folder, "--repo-id", "me/ferry"
    code, output = commands.run(*push, environ=environ | {"HF_TOKEN": "wrong"})
    assert (code, "Cannot push to me/ferry: " in output, "Traceback" in output) == (1, True, False)

    assert f"{hub.address}/me/ferry" in commands.succeed(
        *push, environ=environ | {"HF_TOKEN": "secret"}
    )
    assert (hub.created["organization"], hub.created["name"]) == ("me", "ferry")
    assert hub.created.get("private") is hub.created.get("visibility") is None
    assert [name for name, c in hub.files.items() if c == b"earlier"] == ["replay.mp4", "a.onnx"]
    assert next(yaml.safe_load_all(hub.files["README.md"])) == {
        "library_name": "ml-agents",
        "tags": [
            "Ferry",
            "deep-reinforcement-learning",
            "reinforcement-learning",
            "ML-Agents-Ferry",
        ],
    }
    assert json.loads(hub.files["config.json"])["behaviors"]["Ferry"]["trainer_type"] == "ppo"
    assert hub.files["Ferry.onnx"] == (run / "Ferry.onnx").read_bytes()
    assert any("tfevents" in name for name in hub.files)
    assert b"private" not in hub.files.values()
