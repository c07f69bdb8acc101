"""A whole search, from its folder to `best.yaml`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from corral.cluster.gpus import gpus_for_device
from corral.runtime.signals import StopRequest, catch_signals
from corral.tuning.finals import needs_finals, play_finals
from corral.tuning.local_runner import LocalRunner, divide_machine
from corral.tuning.planning import TrialPlanner
from corral.tuning.ranges import Range
from corral.tuning.records import SearchRecord
from corral.tuning.scheduler import Runner, Scheduler
from corral.tuning.study import open_study, read_search
from trainer_service.config.parsing.merging import list_changes
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.files import write_atomically

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """What to search, and where.

    Attributes:
        trials: The number of trials in all, with those from before a resume.
        parallel: The most trials at once, or None for as many as there is room for.
        ray_address: The cluster that runs the trials, or None for this machine.
        environ: The user's environment variables, for players on this machine.
    """

    ranges: list[Range]
    trials: int
    parallel: int | None
    resume: bool
    ray_address: str | None
    environ: Mapping[str, str]


def run_search(planner: TrialPlanner, options: SearchOptions) -> tuple[SearchRecord, StopRequest]:
    """Run trials until there are enough or a signal comes, and then any finals.

    Raises:
        CorralError: The search cannot start, or the finals cannot be played.
    """
    if not options.resume:
        _check_is_new(planner.folder, options.ranges)
    elif not planner.folder.is_dir():
        raise CorralError(f"There is no search to resume in {planner.folder}.")
    planner.check(options.ranges)

    with _locking(planner.folder), ExitStack() as stack:
        if options.resume:
            search = _resumed_search(planner, options.ranges)
        else:
            settings = planner.shared_settings()
            search = SearchRecord(
                ranges=options.ranges, seed=planner.seed, settings=settings, goal=planner.goal
            )
        planner = planner.with_seed(search.seed)
        ended = len(search.trials) - len(search.in_state("unfinished"))
        remaining = options.trials - ended

        # The runner comes before the study, so that a wrong address leaves no search behind.
        runner = _make_runner(stack, planner, options, remaining) if remaining > 0 else None
        study = stack.enter_context(open_study(planner.folder, search))
        with catch_signals() as stop:  # This comes after Ray, which sets handlers of its own.
            if runner is not None:
                Scheduler(study, planner, runner).run(remaining, stop)
        if stop.received is None and needs_finals(study.record(), planner):
            study.set_shares(play_finals(study.record(), planner, options.environ))
        return study.record(), stop


def write_best(search: SearchRecord, planner: TrialPlanner) -> None:
    """Write `best.yaml` if the best trial is known. Raise `CorralError` if none can come."""
    if needs_finals(search, planner):
        return
    finished = [trial for trial in search.ranking() if trial.state == "finished"]
    if finished:
        best = finished[0]
        if best.progress and best.progress.excess:
            log.warning("No trial has ended within its limits. %s is the closest.", best.name)
        path = planner.folder / "best.yaml"
        write_atomically(path, planner.to_yaml(best.values).encode())
        log.info("Wrote %s, with the settings of %s.", path, planner.folder / best.name)
    elif search.trials and not search.in_state("unfinished"):
        raise CorralError("No trial has finished.")


def _check_is_new(folder: Path, ranges: list[Range]) -> None:
    keys = {searched.key for searched in ranges}
    if not ranges or len(keys) < len(ranges):
        raise CorralError("Name each setting to try once, as in --search learning_rate=1e-5..1e-2.")
    if any(not path.name.startswith(".") for path in folder.glob("*")):
        raise CorralError(f"{folder} exists already. Use --resume, or another --run-id.")


def _resumed_search(planner: TrialPlanner, ranges: list[Range]) -> SearchRecord:
    """Read the stored search, and check that new trials will compare with its trials."""
    search = read_search(planner.folder)
    # The user must repeat the ranges, since a stored range could name a plugin to import.
    if search.ranges != ranges:
        flags = " ".join(command_line(["--search", searched]) for searched in search.ranges)
        raise CorralError(
            f"The search in {planner.folder} had {flags}. Give the same ranges, or use a new "
            "--run-id."
        )
    if search.goal != planner.goal:
        raise CorralError(
            f"The search in {planner.folder} ranks its trials by "
            f"{search.goal.stat if search.goal else 'their score'}. Give --minimize or --maximize "
            "as you did at first, or use a new --run-id."
        )
    settings = planner.shared_settings()
    changes = "; ".join(list_changes(search.settings or settings, settings))
    if changes:
        raise CorralError(
            f"The settings have changed since the search began: {changes}. Its trials would not "
            "compare with new ones. Restore the settings, or use a new --run-id."
        )
    return search.model_copy(update={"settings": settings})


@contextmanager
def _locking(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise CorralError(f"The search in {folder} is still running.") from None
    try:
        yield
    finally:
        lock.release()


def _make_runner(
    stack: ExitStack, planner: TrialPlanner, options: SearchOptions, remaining: int
) -> Runner:
    players = len(planner.settings.env_settings.player_numbers)
    device = planner.settings.torch_settings.device
    if options.ray_address is None:
        slots = divide_machine(
            options.environ,
            trials=remaining,
            parallel=options.parallel,
            players=players,
            device=device,
        )
        return LocalRunner(slots)

    from corral.tuning.ray_runner import RayRunner, joining_cluster  # Only a cluster needs Ray.

    stack.enter_context(joining_cluster(options.ray_address))
    return RayRunner(parallel=options.parallel, cpus=players, gpus=gpus_for_device(device))
