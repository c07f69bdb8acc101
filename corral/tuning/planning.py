"""Turning a search's request and a trial's values into a run, or into a configuration file."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from corral.runtime.request import RunRequest, resolve_settings
from corral.tuning.ranges import Range, assignments_for
from trainer_service.config.loading import load_configuration
from trainer_service.config.parsing.document import read_document, write_document
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.runs.run_folder import RunFolder
from workers.envs.registry import kind_of
from workers.plan import PlayerPlan


@dataclass(frozen=True)
class TrialPlanner:
    """It is sent to the nodes, so it holds the configuration itself and not its file's name.

    Attributes:
        name: The search's run id. A trial's is `NAME/TRIAL`.
        seed: Of every trial, so that they differ only in their settings.
    """

    request: RunRequest
    settings: RunSettings
    name: str
    seed: int

    @classmethod
    def of(cls, request: RunRequest, name: str, *, is_local: bool) -> Self:
        """Check the request, or raise `CorralError`."""
        settings = resolve_settings(request)
        env = settings.env_settings
        if env.env_path is None or env.num_envs == "auto":
            raise CorralError("A search needs a build (--env), and a number for --num-envs.")
        if is_local:
            plan = PlayerPlan.of(settings, Path(), Path.cwd(), {})
            kind_of(env.env_path).check(
                plan.model_copy(update={"env": env.model_copy(update={"base_port": None})})
            )
        if isinstance(request.config, Path):
            with _without_warnings():
                request = request.model_copy(
                    update={"config": _plain(read_document(request.config))}
                )
        return cls(request, settings, name, settings.with_seed().env_settings.seed)

    @property
    def folder(self) -> Path:
        return RunFolder(self.settings.checkpoint_settings.results_dir, self.name).path

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def check(self, ranges: Sequence[Range]) -> None:
        """Raise `CorralError` if a key is unknown or has no effect, or a value is not valid."""
        for searched in ranges:
            requests = (self.request_for("check", {searched.key: v}) for v in searched.examples)
            try:
                with _without_warnings():
                    first, *others = map(resolve_settings, requests)
            except CorralError as error:
                raise CorralError(str(error).replace("--set", "--search")) from None
            if all(each == first for each in others):
                raise CorralError(f"--search {searched.key} would change nothing in a trial.")

    def request_for(self, trial: str, values: Mapping[str, Any]) -> RunRequest:
        flags = {
            **self.request.setting_flags,
            "run_id": f"{self.name}/{trial}",
            "seed": str(self.seed),
        }
        free_ports = "env_settings.base_port=null", "checkpoint_settings.resume=false"
        searched = assignments_for(values, self.settings)
        changes = {
            "setting_flags": flags,
            "assignments": (*self.request.assignments, *searched, *free_ports),
            "auto_resume": True,
            "num_workers": 0,
            "listen": "127.0.0.1:0",
        }
        return self.request.model_copy(update=changes)

    def to_yaml(self, values: Mapping[str, Any]) -> str:
        """Return the user's configuration with these values, and with its own `max_steps`."""
        config, auto = self.request.config, self.request.auto
        env_path = self.settings.env_settings.env_path or ""
        kept = (
            a for a in self.request.assignments if not a.partition("=")[0].endswith("max_steps")
        )
        with _without_warnings():
            configuration = load_configuration(
                kind_of(env_path).find_config(env_path) if config is None else config,
                assignments=[*kept, *assignments_for(values, self.settings)],
                auto=auto,
                implies_auto=lambda _options: config is None,
            )
        return write_document(_plain(configuration.data))


def _plain(data: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys' origins."""
    plain: dict[str, Any] = json.loads(json.dumps(data, default=str))
    return plain


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The file's own warnings have been shown once, and a range may well include a poor value."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
