"""`push`, on the results of a real run."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from tests.support.in_process import shipped_settings, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = shipped_settings(
        tmp_path_factory.mktemp("run"), "builtin:ferry", {"max_steps": 6000}
    )
    return train(settings).folder.path


@pytest.fixture
def hub():
    """As much of the Hub as a commit of small files takes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            answer = {}
            if self.path == "/api/repos/create":
                server.created = json.loads(body)
                answer = {"url": f"{address}/me/ferry"}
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
