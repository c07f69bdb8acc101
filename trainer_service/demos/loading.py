"""Loading the files of a `demo_path` into trajectories, validated against a behaviour's spec."""

import logging
from itertools import zip_longest
from pathlib import Path

import numpy as np

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import Fragment, FragmentBuilder, RowKind, are_usable, is_usable
from trainer_service.core.simulation import Actions, AgentSteps
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.demos.recording import Recording, in_chunks

log = logging.getLogger(__name__)

_SUFFIX = ".demo"
_UNUSABLE = "The recording holds NaN or infinity, or a value of 1e15 or more."


def read_recordings(demo_path: Path) -> list[Recording]:
    """Read a file, or every `.demo` file directly inside a folder.

    Raises:
        CorralError: A file cannot be read, or no file has a step.
    """
    try:
        paths = _find_files(demo_path)
    except OSError as error:
        raise CorralError(f"Cannot read the demonstration {demo_path}: {error.strerror}.") from None
    recordings = list(map(Recording.read, paths))
    if not any(len(recording.steps) for recording in recordings):
        raise CorralError(f"{demo_path} holds no steps. Record the demonstration again.")
    return recordings


def load_demonstrations(
    spec: BehaviorSpec, demo_path: Path, *, with_masks: bool = False
) -> Trajectories:
    """Load a file or a folder as steps, with each action as Unity applied it.

    Uncompressed images are read in the image order of `spec.package`.

    Args:
        with_masks: Keep the action masks. Training does without, since no person is bound by them.

    Raises:
        CorralError: The files cannot be read, or do not match the spec.
    """
    recordings = read_recordings(demo_path)
    lengths = [len(each.is_done) for each in recordings if len(each.steps)]
    table = FragmentBuilder(capacity=sum(lengths))
    for recording in recordings:
        if warning := recording.warning:
            log.warning("%s", warning)
        try:
            if len(recording.steps):
                _append(table, recording, spec)
        except CorralError as error:
            raise CorralError(f"{recording.path} does not fit {spec.name!r}. {error}") from None

    rows = table.build()
    if not with_masks:
        rows.action_mask[:] = True
    steps = _find_steps(rows, lengths, spec.actions)
    if len(steps) == 0:
        raise CorralError(
            f"{demo_path} does not fit {spec.name!r}. "
            f"Every step makes choices outside the behavior's {spec.actions.describe()}."
        )
    return steps


def recorded_returns(steps: Trajectories) -> list[float]:
    """Return the total reward of each recorded episode that has ended."""
    totals = np.bincount(steps.episode, steps.rows.reward[steps.outcome])
    has_ended = steps.rows.kind[steps.outcome] != RowKind.DECISION
    returns: list[float] = totals[steps.episode[has_ended]].tolist()
    return returns


def _find_steps(rows: Fragment, file_lengths: list[int], actions: ActionSpec) -> Trajectories:
    """Arrange the joined rows of all files as steps, without those whose choices are invalid."""
    is_decision = rows.kind == RowKind.DECISION
    last_rows = np.cumsum(file_lengths) - 1
    is_decision[last_rows] = False  # No outcome follows a file's last row.
    decision = np.flatnonzero(is_decision)
    ends_episode = ~is_decision[decision + 1]
    episode = np.cumsum(ends_episode) - ends_episode

    is_in_range = _is_out_of_range(rows.discrete, actions).sum(axis=1) == 0
    is_kept = is_in_range[decision]
    decision = decision[is_kept]
    episode = episode[is_kept]
    outcome = decision + 1
    is_last = ~(is_decision & is_in_range)[outcome]  # A dropped step ends a trajectory.
    return Trajectories(rows, decision, outcome, is_last, episode, open_episodes=frozenset())


def _find_files(path: Path) -> list[Path]:
    if not path.exists():
        where = "" if path.is_absolute() else f" in the working folder, {Path.cwd()}"
        raise CorralError(f"There is no demonstration {path}{where}.")
    if not path.is_dir():
        return [path]
    # On non-Apple file systems, macOS leaves a `._name` beside each file.
    files = [f for f in path.iterdir() if f.match(f"*{_SUFFIX}") and not f.name.startswith("._")]
    if not files:
        raise CorralError(f"The folder {path} has no {_SUFFIX} files.")
    return sorted(files)


def _append(table: FragmentBuilder, recording: Recording, spec: BehaviorSpec) -> None:
    reader = recording.reader(spec.package.image_order)
    actions = recording.recorded_actions()
    _check_sensors(reader.spec.observations, spec.observations)
    spec.check_sensor_order(reader.spec.sensor_names, "the recording")
    _check_actions(actions, recording.actions, spec.actions)
    if not are_usable(actions.continuous):
        raise CorralError(_UNUSABLE)
    for infos in in_chunks(record.info for record in recording.records()):
        table.append(_without_actions(reader.read(infos), spec))
    rows = table.build()
    first_row = len(rows) - len(recording.is_done)
    steps = first_row + recording.steps
    # A heuristic's actions may exceed ±1, but a policy's cannot.
    rows.continuous[steps] = actions.continuous.clip(-1, 1)
    rows.discrete[steps] = actions.discrete
    _warn_of_out_of_range_actions(recording.path, actions.discrete, spec.actions)


def _without_actions(entries: AgentSteps, spec: BehaviorSpec) -> Fragment:
    """Convert records to a fragment whose actions are left as zeros."""
    is_needed = entries.kind != RowKind.TERMINATED  # A terminal observation may be NaN.
    if not all(are_usable(each[is_needed]) for each in entries.observations):
        raise CorralError(_UNUSABLE)
    fragment = Fragment.zeros(len(entries), spec)
    for column, readings in zip(fragment.observations, entries.observations, strict=True):
        usable = readings if are_usable(readings) else np.where(is_usable(readings), readings, 0)
        column[:] = _convert_dtype(usable, column)
    fragment.kind[:] = entries.kind
    fragment.reward[:] = entries.reward
    # A file does not declare the branches of an actuator component.
    has_all_branches = entries.action_mask.shape == fragment.action_mask.shape
    fragment.action_mask[:] = entries.action_mask if has_all_branches else True
    return fragment


def _is_out_of_range(discrete: Ints, expected: ActionSpec) -> Bools:
    """Flag choices outside their branch, [N, D]. Unity does not check a heuristic's actions."""
    return (discrete < 0) | (discrete >= np.array(expected.branch_sizes))


def _warn_of_out_of_range_actions(path: Path, discrete: Ints, expected: ActionSpec) -> None:
    for branch, is_invalid in enumerate(_is_out_of_range(discrete, expected).T):
        if is_invalid.any():
            values = " or ".join(map(str, np.unique(discrete[is_invalid, branch])))
            log.warning(
                "%s: %d of %d steps choose %s in branch %d, which has 0 to %d. Those steps are "
                "left out.",
                path,
                is_invalid.sum(),
                len(discrete),
                values,
                branch,
                expected.branch_sizes[branch] - 1,
            )


def _convert_dtype(readings: Array, column: Array) -> Array:
    """Convert between 8-bit and float images, for a sensor whose Compression Type has changed."""
    if readings.dtype == column.dtype:
        return readings
    if column.dtype == np.uint8:
        as_bytes: Array = (readings.clip(0, 1) * 255).round()
        return as_bytes
    return readings / 255


def _check_sensors(
    recorded: tuple[ObservationSpec, ...], expected: tuple[ObservationSpec, ...]
) -> None:
    differences = []
    for index, (then, now) in enumerate(zip_longest(recorded, expected)):
        if then is None or now is None or then.shape != now.shape:
            differences.append(
                f"Sensor {index} is {_describe_sensor(then)} in the recording and "
                f"{_describe_sensor(now)} now."
            )
    if differences:
        raise CorralError(" ".join(differences))


def _describe_sensor(sensor: ObservationSpec | None) -> str:
    if sensor is None:
        return "missing"
    shape = list(sensor.shape)
    return f"{sensor.name!r} {shape}" if sensor.name else str(shape)


def _check_actions(recorded: Actions, declared: ActionSpec, expected: ActionSpec) -> None:
    """Check the recorded sizes, since a file does not declare an actuator component's actions."""
    continuous = recorded.continuous.shape[1]
    branches = recorded.discrete.shape[1]
    if (continuous, branches) != (expected.continuous_size, expected.branches):
        raise CorralError(
            f"The recording has {continuous} continuous action(s) and {branches} discrete "
            f"branch(es), and the behavior has {expected.describe()}."
        )
    if declared.branch_sizes != expected.branch_sizes[: declared.branches]:
        raise CorralError(
            f"The recording has {declared.describe()}, and the behavior has {expected.describe()}."
        )
