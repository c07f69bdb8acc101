"""`corral evaluate`: play exported models, and report their mean return."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.terminal import show_logs, show_notice
from corral.cli.playing import play_until
from corral.runtime import setting_flags
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import EngineSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.logs import printable
from trainer_service.core.protocol import Brain, Episode
from trainer_service.core.specs import BehaviorSpec
from trainer_service.storage.file_names import NEWER, behavior_name, current_model, read_stems
from trainer_service.storage.metadata import find_checkpoints, read_metadata
from trainer_service.storage.mlagents.runs import read_lessons
from trainer_service.storage.run_folder import RunFolder
from workers.evaluation.confidence import LEVEL, Estimate, estimate

if TYPE_CHECKING:
    from workers.evaluation.unity_model import UnityModel

log = logging.getLogger(__name__)

_FLAGS = mlagents_flags.PLAYER_FLAGS | {"--time-scale", "--width", "--height", "--quality-level"}
_INHERITED_SETTINGS: dict[str, Any] = {
    "env_settings": {"uncompressed_image_order"},
    "engine_settings": set(EngineSettings.model_fields) - {"no_graphics", "no_graphics_monitor"},
}
_MODEL_SUFFIX = re.compile(rf"(-best|-\d+)?({NEWER})?$")


@click.command(
    cls=mlagents_flags.Command,
    params=[*mlagents_flags.options(lambda name: name in _FLAGS), run_flags.SET],
    short_help="Play exported models, and report their mean return.",
    help="Play ONNX files just as they are, and report the mean return with its 95% confidence "
    "interval. A run's folder stands for its models, with the engine settings and the last lesson "
    "that they were trained in.",
)
@click.argument(
    "sources",
    metavar="RUN_OR_ONNX...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option("--episodes", type=click.IntRange(min=1), default=100, show_default=True, metavar="N")
@click.option("--best", is_flag=True, help="Take a run's best models instead of its last.")
@click.option("--deterministic", is_flag=True, help="Take the likeliest action, never sampling.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def evaluate(context: click.Context, /, sources: Sequence[Path], **values: Any) -> None:
    """Play the models and print the result. After Ctrl-C, report the episodes that had finished.

    `context.obj` holds the user's environment variables.
    """
    # Deferred, since these modules import ONNX Runtime.
    from workers.evaluation.evaluator import Evaluator
    from workers.evaluation.unity_model import UnityModel
    from workers.rollout.inference import seed_sessions

    show_logs(to_stderr=True)
    paths = [path for source in sources for path in _models_in(source, best=values["best"])]
    settings = _read_settings(next(filter(Path.is_dir, sources), None), values)
    seed_sessions(settings.env_settings.seed)
    models = [UnityModel(path, deterministic=values["deterministic"]) for path in paths]
    for model in models:
        model.sensor_names = model.sensor_names or _sensor_names_beside(model.path)
    evaluator = Evaluator(partial(_choose_model, models), values["episodes"], show_notice)
    stop = play_until(lambda: evaluator.is_complete, evaluator.step, settings, context.obj)

    results = [
        _summarize(brain, state.model.path, state.finished)
        for brain, state in sorted(evaluator.by_brain.items())
        if state.finished
    ]
    if not results:
        raise CorralError("No episode has finished.")
    for model in models:
        if not any(state.model is model for state in evaluator.by_brain.values()):
            log.warning("%s has played no behavior. Each is played by one model.", model.path)
    if not evaluator.is_complete:
        log.warning("It was stopped early, so the longest episodes are missing.")
    has_teams = any(brain.team for brain in evaluator.by_brain)
    lines = (_describe(result, has_teams=has_teams) for result in results)
    click.echo(json.dumps(results, indent=2) if values["as_json"] else printable("\n".join(lines)))
    context.exit(stop.exit_code)


def _models_in(source: Path, *, best: bool) -> list[Path]:
    if source.suffix in (".safetensors", ".pt"):
        raise CorralError(f"{source} is a checkpoint. Name the .onnx file, or corral export one.")
    if not source.is_dir():
        if best:
            raise CorralError(f"--best chooses in a run's folder, and {source} is a file.")
        return [source]
    stems = read_stems(source).values()  # A behaviour's own name may end in -best.
    models = sorted(p for p in source.glob("*.onnx") if p.is_file() and not p.stem.endswith(NEWER))
    matching = [p for p in models if (p.stem.endswith("-best") and p.stem not in stems) == best]
    if not matching:
        advice = (
            "corral keeps one after 100 episodes." if best else "Name one run's folder, or a file."
        )
        raise CorralError(f"{source} has no {'best ' * best}model. {advice}")
    return list(map(current_model, matching))


def _sensor_names_beside(model: Path) -> list[str]:
    """Read sensor names from a nearby checkpoint, since a format 1 model does not record them."""
    for folder in (model.with_name(_MODEL_SUFFIX.sub("", model.stem)), model.parent):
        for checkpoint in find_checkpoints(folder)[-1:]:
            with suppress(CorralError):
                spec = read_metadata(checkpoint).spec
                if model.stem.startswith(spec.name):
                    return spec.sensor_names
    return []


def _read_settings(run: Path | None, values: Mapping[str, Any]) -> RunSettings:
    """Combine the flags with a run's engine settings and last lesson.

    The executable and its arguments are never inherited, since the run's folder may be untrusted.
    """
    inherited = []
    if run and (file := RunFolder.at(run).configuration).exists():
        run_settings = load_configuration(file).settings
        sections = run_settings.model_dump(mode="json", include=_INHERITED_SETTINGS)
        lessons = read_lessons(run)
        sections["environment_parameters"] = {
            name: value.curriculum[: lessons.get(name, 0) + 1][-1].value.model_dump()
            for name, value in run_settings.environment_parameters.items()
        }
        inherited = [f"{section}={json.dumps(value)}" for section, value in sections.items()]
    flags, assignments = setting_flags.overrides(values), [*inherited, *values["assignments"]]
    return load_configuration(None, flags, assignments=assignments).settings.with_seed()


def _choose_model(models: Sequence["UnityModel"], spec: BehaviorSpec) -> "UnityModel":
    """Choose a behaviour's model by file name. A single model may have any name."""
    exact = [model for model in models if behavior_name(model.path.stem) == spec.name]
    similar = [
        model
        for model in models
        if behavior_name(_MODEL_SUFFIX.sub("", model.path.stem)) == spec.name
    ]
    # An exact match wins, since Bot-2 may name a behaviour rather than Bot's model at step 2.
    match exact or similar or (models if len(models) == 1 else []):
        case [model]:
            return model
        case []:
            raise CorralError(f"The scene has {spec.name!r}, and no model is named after it.")
        case several:
            paths = " and ".join(str(model.path) for model in several)
            raise CorralError(f"{paths} are all for {spec.name!r}. Evaluate one at a time.")


def _summarize(brain: Brain, model: Path, episodes: Sequence[Episode]) -> dict[str, Any]:
    group_returns = [each.group_reward for each in episodes if each.group_reward is not None]
    return {
        **brain._asdict(),
        "model": str(model),
        "return": estimate([each.reward for each in episodes])._asdict(),
        "group_return": estimate(group_returns)._asdict() if group_returns else None,
        "length": estimate([each.decisions for each in episodes])._asdict(),
    }


def _describe(result: Mapping[str, Any], *, has_teams: bool) -> str:
    team = f", team {result['team']}" if has_teams else ""
    estimates = [
        f"{key.replace('_', ' ')} {_format_estimate(Estimate(**result[key]))}"
        for key in ("return", "group_return", "length")
        if result[key]
    ]
    count = result["return"]["samples"]
    heading = f"{result['behavior']}{team}, by {result['model']} in {count:,} episode(s)"
    return f"{heading}: mean {', '.join(estimates)}"


def _format_estimate(value: Estimate) -> str:
    interval = "" if value.low is None else f" ({LEVEL:.0%}: {value.low:.4g} to {value.high:.4g})"
    return f"{value.mean:.4g}{interval}"
