"""Turning a search's request and a trial's values into a run, or into a configuration file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_settings
from corral.runtime.settings.auto_flag import AutoFlag
from corral.tuning.ranges import Range, assignments_for
from corral.tuning.records import StatGoal, TrialRecord
from corral.tuning.trial import TrialJob
from trainer_service.config.loading import Draft
from trainer_service.config.parsing.assignments import Assignment, key_of
from trainer_service.config.parsing.document import read_document, write_document
from trainer_service.config.run import SIMULATION_KEYS, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings
from trainer_service.runs.stored_run import StoredRun
from workers.envs.registry import kind_of
from workers.plan import PlayerPlan

_DECIDING_SETTINGS: dict[str, Any] = {
    "default_settings": True,
    "behaviors": True,
    "environment_parameters": True,
    "env_settings": {"env_path", "env_args", "num_envs", "num_areas", "uncompressed_image_order"},
    "engine_settings": SIMULATION_KEYS["engine_settings"],
    "checkpoint_settings": {"initialize_from", "keep_lesson", "changed_at"},
}


@dataclass(frozen=True)
class TrialPlanner:
    """Makes each trial's run from the user's request.

    Attributes:
        request: Holds the configuration's content and not its file's name, so that every trial
            gets the same configuration, on any node and whatever becomes of the file.
        name: The search's run id. A trial's is `NAME/TRIAL`.
        seed: The seed of every trial, so that trials differ only in their settings.
    """

    request: RunRequest
    settings: RunSettings
    name: str
    seed: int
    goal: StatGoal | None = None

    @classmethod
    def of(
        cls, request: RunRequest, name: str, *, is_local: bool, goal: StatGoal | None = None
    ) -> Self:
        """Check the request, or raise `CorralError`."""
        settings = resolve_settings(request)
        env = settings.env_settings
        if env.env_path is None or env.num_envs == "auto":
            raise CorralError("A search needs a build (--env), and a number for --num-envs.")
        if is_local:
            on_free_ports = env.model_copy(update={"base_port": None})
            plan = PlayerPlan.of(settings, Path(), Path.cwd(), {})
            kind_of(env.env_path).check(plan.model_copy(update={"env": on_free_ports}))
        if isinstance(request.config, Path):
            with without_warnings():
                content = _plain(read_document(request.config))
            request = replace(request, config=content)
        return cls(request, settings, name, settings.with_seed().env_settings.seed, goal)

    @property
    def folder(self) -> Path:
        return StoredRun.named(self.settings.checkpoint_settings.results_dir, self.name).path

    @property
    def ranks_by_games(self) -> bool:
        """Whether the trials must play each other, since they have ratings and no other figure."""
        sections = self.settings.default_settings, *self.settings.behaviors.values()
        return not self.goal and any(section.self_play for section in sections if section)

    def shared_settings(self) -> dict[str, Any]:
        """Return the settings that must be the same in all trials for their scores to compare."""
        return self.settings.model_dump(mode="json", include=_DECIDING_SETTINGS)

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def check(self, ranges: Sequence[Range]) -> None:
        """Raise `CorralError` if a key is unknown or has no effect, or a value is not valid."""
        for searched in ranges:
            examples = ({searched.key: value} for value in searched.examples)
            requests = (self._request_for("check", values) for values in examples)
            try:
                with without_warnings():
                    first, *others = map(resolve_settings, requests)
            except CorralError as error:
                raise CorralError(str(error).replace("--set", "--search")) from None
            if all(each == first for each in others):
                raise CorralError(f"--search {searched.key} would change nothing in a trial.")

    def job_for(self, trial: TrialRecord) -> TrialJob:
        return TrialJob(
            request=self._request_for(trial.name, trial.values),
            folder=self.folder.absolute() / trial.name,
            working_folder=Path.cwd(),
            goal=self.goal,
        )

    def _request_for(self, trial: str, values: Mapping[str, Any]) -> RunRequest:
        # Trials run side by side on free ports, and `auto_resume` decides whether each resumes.
        fixed = ("env_settings.base_port", None), ("checkpoint_settings.resume", False)
        searched = assignments_for(values, self.settings)
        request = self.request.with_options(
            run_id=f"{self.name}/{trial}",
            seed=self.seed,
            auto_resume=True,
            num_workers=0,
            listen="127.0.0.1:0",
        )
        assignments = *request.assignments, *self._equal_lengths(), *searched, *fixed
        return replace(request, assignments=assignments)

    def _equal_lengths(self) -> Iterator[Assignment]:
        """Trials compare only at equal steps, so none may go on for as long as it improves."""
        # The default comes first, since it replaces what the file says of each behaviour.
        sections = {"default_settings": self.settings.default_settings}
        sections |= {f"behaviors.{name}": own for name, own in self.settings.behaviors.items()}
        present = {section: own for section, own in sections.items() if own}
        if not all(own.has_max_steps for own in present.values()):
            yield from ((f"{section}.max_steps", own.max_steps) for section, own in present.items())

    def to_yaml(self, values: Mapping[str, Any]) -> str:
        """Return the user's configuration with these values, and with its own `max_steps`."""
        config = self.request.config
        env_path = self.settings.env_settings.env_path or ""
        kept = (each for each in self.request.assignments if not key_of(each).endswith("max_steps"))
        with without_warnings():
            draft = Draft(kind_of(env_path).find_config(env_path) if config is None else config)
            draft.assign([*kept, *assignments_for(values, self.settings)])
            AutoFlag.of(self.request).apply(draft.data)
            configuration = draft.validate()
        return write_document(_plain(configuration.data))


def _plain(data: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a configuration into plain dictionaries, whose keys do not know their file and line."""
    plain: dict[str, Any] = json.loads(json.dumps(data, default=str))
    return plain
