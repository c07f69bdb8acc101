"""A real Ray cluster of two nodes, with token authentication, that contacts nothing outside."""

import json
import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.network import Namespace, can_isolate
from tests.support.processes import Commands
from workers.pool import quiet_ray

HEAD = "127.0.0.2"
SECOND = "127.0.0.3"
RAY = [str(Path(sys.executable).with_name("ray"))]


class TwoNodes:
    """Runs commands as a user whose home folder is not the nodes'."""

    def __init__(self, folder):
        self.commands = Commands(folder)
        self.home = quiet_ray.make_folder()
        self._prefix = Namespace(self.commands).prefix if can_isolate() else ()
        self.address = f"http://{HEAD}:28265"
        self.head_address = f"{HEAD}:26379"
        self.commands.environ |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self._quiet = quiet_ray.environment(self.home) | {"XDG_CONFIG_HOME": str(self.home)}
        del self._quiet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # It forbids a second node.

    def start_head(self):
        self._start_node(
            HEAD,
            "--head",
            "--port=26379",
            f"--temp-dir={self.home}/ray",
            "--ray-client-server-port=26380",
            f"--dashboard-host={HEAD}",
            "--dashboard-port=28265",
        )

    def start_second(self):
        # This node claims a GPU, which Ray only counts.
        self._start_node(SECOND, f"--address={self.head_address}", "--num-gpus=1")

    def lose_second(self):
        for process in self.commands.leftovers():
            if process.info["environ"].get("CORRAL_TEST_NODE") == SECOND:
                with suppress(psutil.Error):
                    process.kill()

    def node_of_learner(self):
        (learner,) = (
            p for p in self.commands.leftovers() if "--manifest=manifest.json" in p.info["cmdline"]
        )
        return learner.info["environ"]["CORRAL_TEST_NODE"]

    def close(self):
        self.commands.kill_leftovers()
        shutil.rmtree(self.home, ignore_errors=True)

    def start(self, *arguments, **options):
        return self.commands.start(*arguments, prefix=self._prefix, **options)

    def run(self, *arguments, **options):
        return self.commands.run(*arguments, prefix=self._prefix, **options)

    def succeed(self, *arguments, **options):
        return self.commands.succeed(*arguments, prefix=self._prefix, **options)

    def ask(self, *arguments):
        return json.loads(self.succeed(*arguments, "--json"))

    def _start_node(self, address, *flags):
        ports = 23000 if address == HEAD else 24000
        self.start(
            "start",
            "--block",
            f"--node-ip-address={address}",
            "--num-cpus=1",
            *flags,
            f"--object-store-memory={80 << 20}",
            f"--dashboard-agent-listen-port={ports}",
            f"--min-worker-port={ports + 1}",
            f"--max-worker-port={ports + 200}",
            program=RAY,
            environ=self._quiet | {"CORRAL_TEST_NODE": address},
        ).wait_to_say("Ray runtime started")
