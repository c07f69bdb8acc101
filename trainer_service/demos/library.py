"""A `demo_path`, checked against a behaviour and joined into trajectories."""

import logging
from pathlib import Path

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import Fragment, RowKind, are_usable, is_usable
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.recording import Recording

log = logging.getLogger(__name__)

SUFFIX = ".demo"


def read_recordings(demo_path: Path) -> list[Recording]:
    """Read a file, or every `.demo` file directly inside a folder.

    Args:
        demo_path: As the configuration gives it.

    Raises:
        CorralError: A file cannot be read, or there is not a single step.
    """
    try:
        paths = _find_files(demo_path)
    except OSError as error:
        raise CorralError(f"Cannot read the demonstration {demo_path}: {error.strerror}.") from None
    recordings = list(map(Recording.read, paths))
    if not any(len(recording.steps) for recording in recordings):
        raise CorralError(f"{demo_path} holds no steps. Record it again.")
    return recordings


def load_demonstrations(spec: BehaviorSpec, demo_path: Path) -> Trajectories:
    """Pair each observation with the action taken at it, as Unity applied it, and its outcome.

    Args:
        spec: The behaviour that is to learn from them. Their images are read as its player's are.
        demo_path: A file or a folder.

    Raises:
        CorralError: They cannot be read, or do not fit the behaviour.
    """
    tables = []
    for recording in read_recordings(demo_path):
        if damage := recording.damage:
            log.warning("%s", damage)
        try:
            tables += [_table(recording, spec)] if len(recording.steps) else []
        except CorralError as error:
            raise CorralError(f"{recording.path} does not fit {spec.name!r}. {error}") from None

    rows = Fragment.concatenate(tables)
    acts = rows.kind == RowKind.DECISION
    acts[np.cumsum([len(table) for table in tables]) - 1] = False  # No outcome follows in its file.
    decision = np.flatnonzero(acts)
    ends = ~acts[decision + 1]
    episode = np.cumsum(ends) - ends

    is_possible = _is_outside(rows.discrete, spec.actions).sum(axis=1) == 0
    decision, episode = decision[is_possible[decision]], episode[is_possible[decision]]
    if not len(decision):
        raise CorralError(
            f"{demo_path} does not fit {spec.name!r}. "
            f"Every step makes choices outside the behavior's {spec.actions.describe()}."
        )
    is_last = ~(acts & is_possible)[decision + 1]  # No sequence may reach across a gap.
    log.info("%s learns from %s steps in %s.", spec.name, f"{len(decision):,}", demo_path)
    return Trajectories(rows, decision, decision + 1, is_last, episode, frozenset())


def _find_files(path: Path) -> list[Path]:
    if not path.exists():
        where = "" if path.is_absolute() else f" in the working folder, {Path.cwd()}"
        raise CorralError(f"There is no demonstration {path}{where}.")
    if not path.is_dir():
        return [path]
    # On other systems' disks, macOS leaves a `._name` beside each file.
    files = [f for f in path.iterdir() if f.match(f"*{SUFFIX}") and not f.name.startswith("._")]
    if not files:
        raise CorralError(f"The folder {path} has no {SUFFIX} files.")
    return sorted(files)


def _table(recording: Recording, spec: BehaviorSpec) -> Fragment:
    reader, actions = recording.reader(spec.package.image_order), recording.taken()
    _check_sensors(reader.spec.observations, spec.observations)
    spec.check_sensor_order(reader.spec.sensor_names, "the recording")
    _check_actions(actions, recording.actions, spec.actions)
    entries = reader.read([record.info for record in recording.records])
    is_needed = entries.kind != RowKind.TERMINATED  # As in training, a terminal one may be NaN.
    needed = (each[is_needed] for each in entries.observations if not are_usable(each))
    if not all(map(are_usable, (*needed, actions.continuous))):
        raise CorralError("It holds NaN or infinity, or a value of 1e15 or more.")

    table = Fragment.zeros(len(entries), spec)
    for column, readings in zip(table.observations, entries.observations, strict=True):
        usable = readings if are_usable(readings) else np.where(is_usable(readings), readings, 0)
        column[:] = _converted(usable, column)
    table.kind[:], table.reward[:], table.action_mask[:] = entries.kind, entries.reward, True
    # A heuristic may go beyond ±1, where no policy can follow.
    table.continuous[recording.steps] = actions.continuous.clip(-1, 1)
    table.discrete[recording.steps] = actions.discrete
    _warn_of_impossible_choices(recording.path, actions.discrete, spec.actions)
    return table


def _is_outside(discrete: Ints, live: ActionSpec) -> Bools:
    """Find the choices that their branch lacks, [N, D]. Unity does not check a heuristic's."""
    return (discrete < 0) | (discrete >= np.array(live.branch_sizes))


def _warn_of_impossible_choices(path: Path, discrete: Ints, live: ActionSpec) -> None:
    for branch, is_outside in enumerate(_is_outside(discrete, live).T):
        if is_outside.any():
            values = " or ".join(map(str, np.unique(discrete[is_outside, branch])))
            log.warning(
                "%s: %d of %d steps choose %s in branch %d, which has 0 to %d. They are left out.",
                *(path, is_outside.sum(), len(discrete), values),
                *(branch, live.branch_sizes[branch] - 1),
            )


def _converted(readings: Array, column: Array) -> Array:
    """Allow for a sensor whose Compression Type has been changed since it was recorded."""
    if readings.dtype == column.dtype:
        return readings
    return (readings.clip(0, 1) * 255).round() if column.dtype == np.uint8 else readings / 255


def _check_sensors(
    recorded: tuple[ObservationSpec, ...], live: tuple[ObservationSpec, ...]
) -> None:
    def describe(sensors: tuple[ObservationSpec, ...], index: int) -> str:
        if index >= len(sensors):
            return "missing"
        name, shape = sensors[index].name, list(sensors[index].shape)
        return f"{name!r} {shape}" if name else str(shape)

    differences = [
        f"Sensor {i} is {describe(recorded, i)} in the recording and {describe(live, i)} now."
        for i in range(max(len(recorded), len(live)))
        if [s.shape for s in recorded[i : i + 1]] != [s.shape for s in live[i : i + 1]]
    ]
    if differences:
        raise CorralError(" ".join(differences))


def _check_actions(taken: Actions, declared: ActionSpec, live: ActionSpec) -> None:
    """Go by what was recorded, since the file does not declare an actuator component's actions."""
    continuous, branches = taken.continuous.shape[1], taken.discrete.shape[1]
    if (continuous, branches) != (live.continuous_size, live.branches):
        raise CorralError(
            f"It has {continuous} continuous action(s) and {branches} discrete branch(es), "
            f"and the behavior has {live.describe()}."
        )
    if declared.branch_sizes != live.branch_sizes[: declared.branches]:
        raise CorralError(f"It has {declared.describe()}, and the behavior {live.describe()}.")
