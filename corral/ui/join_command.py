"""The command with which another machine joins a live run as a worker."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from nicegui import ui

from corral.client import Client, worker_flags
from corral.results.run_source import RunSource
from corral.ui.widgets import box, button, card
from trainer_service.config.run import RunSettings
from trainer_service.core.output.commands import command_line
from trainer_service.core.stats.run_stats import WorkerStats
from trainer_service.transport.address import Address
from workers.envs.registry import is_build

_PLACEHOLDERS = {
    "YOUR_TOKEN_FILE": "a copy of the learner's token file",
    "YOUR_CERTIFICATE": "a copy of the learner's certificate",
    "YOUR_BUILD": "the path of the same build",
    "YOUR_ARGUMENTS": "the run's own --env-args",
}
_FILE_FLAGS = {"--token-file": "YOUR_TOKEN_FILE", "--tls-ca": "YOUR_CERTIFICATE"}


class JoinCommand(NamedTuple):
    """The learner's address, and the words of the command, which may include placeholders."""

    address: Address
    words: list[str]


def make_join_command(
    source: RunSource, client: Client, workers: Sequence[WorkerStats]
) -> JoinCommand:
    """Write the command for a live run. This blocks, since it reads the run's settings."""
    address = _reachable_address(source, client)
    words = ["corral", "worker", "--learner", str(address)]
    words += _credential_flags(client, address)
    words += _env_flags(source.settings(), workers)
    return JoinCommand(address, words)


def draw_join_command(join: JoinCommand) -> None:
    note = "Run this command on the other machine."
    if join.address.is_loopback:
        note = (
            "This command works on this machine. Other machines can join only a run that was "
            f"started with --listen 0.0.0.0:{join.address.port}."
        )
    for placeholder, meaning in _PLACEHOLDERS.items():
        if placeholder in join.words:
            note += f" Replace {placeholder} with {meaning}."
    command = command_line(join.words)

    def copy() -> None:
        ui.clipboard.write(command)
        ui.notify("Copied.", icon="check")

    with card("Add a machine", note):
        ui.label(command).classes("command")
        with box("actions"):
            button("Copy", "content_copy", copy)


def _reachable_address(source: RunSource, client: Client) -> Address:
    """Return the learner's address as another machine would give it.

    A run's folder has a loopback address even if the learner listens on all interfaces. Only such
    a learner has generated a TLS authority.
    """
    address = Address.parse(client.address)
    if address.is_loopback and source.folder and source.folder.has_own_authority:
        return address.with_host(socket.gethostname())
    return address


def _credential_flags(client: Client, address: Address) -> list[str]:
    """Repeat the client's flags, with a placeholder in place of each of this machine's files."""
    flags = worker_flags(client)
    if not address.is_loopback and "--token-file" not in flags:
        flags = ["--token-file", "YOUR_TOKEN_FILE", *flags]
    words: list[str] = []
    for word in flags:
        previous = words[-1] if words else ""
        words.append(_FILE_FLAGS.get(previous, word))
    return words


def _env_flags(settings: RunSettings | None, workers: Sequence[WorkerStats]) -> list[str]:
    """Repeat the run's own flags for its environment."""
    if settings is None:
        # An address gives no settings. A build's fingerprint has a + if the build has arguments.
        flags = ["--env", "YOUR_BUILD"]
        if any("+" in worker.build for worker in workers):
            flags += ["--env-args", "YOUR_ARGUMENTS"]
        return flags
    env = settings.env_settings
    flags = []
    if settings.engine_settings.no_graphics:
        flags.append("--no-graphics")
    is_same_everywhere = env.env_path is not None and not is_build(env.env_path)
    flags += ["--env", str(env.env_path) if is_same_everywhere else "YOUR_BUILD"]
    if env.env_args:
        flags += ["--env-args", *env.env_args]
    return flags
