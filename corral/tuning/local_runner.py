"""Running trials on this machine, each with its own share of the cores and the GPUs."""

import logging
from collections.abc import Iterator, Mapping
from queue import SimpleQueue
from threading import Event

from corral.runtime.sizing import usable_cores
from corral.tuning.records import Measurement
from corral.tuning.trial import GPUS_VARIABLE, TrialJob, limited_environ, train
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)


class LocalRunner:
    """Runs each trial as a child process, without Ray."""

    def __init__(self, slots: list[dict[str, str]]) -> None:
        """Take the environment variables of each trial that may run at once."""
        self._capacity = len(slots)
        self._free_slots: SimpleQueue[dict[str, str]] = SimpleQueue()
        for environ in slots:
            self._free_slots.put(environ)

    def capacity(self) -> int:
        return self._capacity

    def run(self, job: TrialJob, stop: Event) -> Iterator[Measurement]:
        environ = self._free_slots.get()
        try:
            yield from train(job, environ, stop.is_set)
        finally:
            self._free_slots.put(environ)


def divide_machine(
    environ: Mapping[str, str],
    *,
    trials: int,
    parallel: int | None,
    players: int,
    device: str | None,
) -> list[dict[str, str]]:
    """Return the environment variables of each trial that runs at once.

    Args:
        environ: The user's own variables.
        trials: The number of trials that are left to run.
        parallel: `--parallel`. None gives a trial a core for each player, and one for its learner.
        device: `--torch-device`. A trial gets a GPU only if this names one.
    """
    cores = usable_cores()
    kind, _, gpu_index = (device or "").partition(":")
    gpus = _list_gpus(environ) if kind == "cuda" else []
    if parallel is None:
        parallel = max(1, cores // (players + 1))
        if gpus:
            parallel = 1 if gpu_index else min(parallel, len(gpus))
    parallel = min(parallel, trials)
    cores_each = max(1, cores // parallel)
    log.info("Running %d trial(s) at once, with %d core(s) each.", parallel, cores_each)
    if device is None:
        log.info("The trials train on the CPU. To give each a GPU, add --torch-device cuda.")

    if gpus and not gpu_index:
        gpus_by_slot = [[gpus[slot % len(gpus)]] for slot in range(parallel)]
    else:
        # cuda:N counts among all of the GPUs, and a trial uses none but the one that it names.
        gpus_by_slot = [gpus] * parallel
    return [limited_environ(environ, cores_each, own_gpus) for own_gpus in gpus_by_slot]


def _list_gpus(environ: Mapping[str, str]) -> list[str]:
    """Name the GPUs that the search may use, as CUDA does. Raise `CorralError` if there is none."""
    if GPUS_VARIABLE in environ:
        names = (name.strip() for name in environ[GPUS_VARIABLE].split(","))
        gpus = [name for name in names if name not in ("", "-1")]
    else:
        import torch  # This takes seconds, and only a search on GPUs needs it.

        gpus = [str(index) for index in range(torch.cuda.device_count())]
    if not gpus:
        raise CorralError(
            "--torch-device asks for a GPU, but torch sees none. Leave the flag out to search on "
            "the CPU, or give it to corral train, which explains what is missing."
        )
    return gpus
