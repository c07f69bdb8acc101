"""What one learner can take in and send out, from simulated workers, while it trains.

    python -m benchmarks.load --streams 1 --streams 64

The data has 3DBall's shape. The learner decodes, checks and joins the fragments, draws each buffer,
and publishes weights after it. No update could keep up with so many steps, so those updates are
empty, and another of its threads runs 3DBall's updates on random data without a pause.
"""

import asyncio
import logging
import math
import multiprocessing
import os
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import MutableSequence
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import click
import grpc
import numpy as np
import psutil

from trainer_service.core.fragment import Fragment
from trainer_service.core.protocol import Delivery, Hello, Report
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.messages.generated.learner_pb2 import RolloutResponse
from trainer_service.messages.worker_messages import encode_request
from workers.rollout.send_window import SendWindow

_SPEC = BehaviorSpec("Ball", (ObservationSpec("state", (8,)),), ActionSpec(2))
_AGENTS = 12  # for each stream
_WARM_UP_VERSIONS = 3  # The windows are sized once an update has been timed.
_WARM_UP_S = 1.0
_MAX_VERSIONS = 1 << 16


def _serve(buffer_size: int, finished_s: MutableSequence[float], pipe: Connection) -> None:
    """Be a learner, and note when each version's update would have had its last minibatch."""
    import torch

    from benchmarks.updates import CASES, gradient_steps
    from trainer_service.algorithms.optimizer import PreparedUpdate
    from trainer_service.algorithms.ppo import PPO
    from trainer_service.algorithms.registry import ALGORITHMS
    from trainer_service.config.run import RunSettings
    from trainer_service.learner.learner import Learner
    from trainer_service.restore.start import resolve_start
    from trainer_service.runs.run_folder import RunFolder
    from trainer_service.server.port import listening
    from trainer_service.server.services import serve
    from trainer_service.transport.address import LOOPBACK, Address

    class Idle(PPO):
        version = 0

        def prepare(self, *_arguments: Any, **_options: Any) -> PreparedUpdate[Any]:
            self.version += 1
            finished_s[self.version % _MAX_VERSIONS] = time.time()
            return PreparedUpdate((), {}, {})

    torch.set_num_threads(1)
    training = gradient_steps(CASES["3DBall"])
    trained_s = deque([0.0], maxlen=1)
    next(training)
    # The thread's own time shows its waits for Python's lock, and not a slower, shared core.
    times_s = (time.thread_time() for _ in training)
    threading.Thread(target=trained_s.extend, args=[times_s], daemon=True).start()
    ALGORITHMS["ppo"] = ALGORITHMS["ppo"]._replace(optimizer=Idle)
    logging.disable(logging.WARNING)  # The same fragments are sent for ever, and so look stale.
    never = 10**12
    behavior = {"max_steps": never, "checkpoint_interval": never, "summary_freq": 10**6}
    with tempfile.TemporaryDirectory() as results, listening(Address(LOOPBACK, 0)) as (server, at):
        settings = RunSettings.model_validate(
            {
                "default_settings": behavior
                | {"time_horizon": 1000, "hyperparameters": {"buffer_size": buffer_size}},
                "env_settings": {"seed": 0},
                "checkpoint_settings": {"results_dir": results},
            }
        )
        folder = RunFolder(Path(results), "ppo")
        with folder.claim(settings.checkpoint_settings):
            learner = Learner(resolve_start(folder, settings), folder, [torch.device("cpu")])
            serve(server, learner)
            pipe.send(str(at))
            while pipe.recv():
                pipe.send((learner.stats().behaviors[_SPEC.name].step, trained_s[0]))
            learner.close()
    os._exit(0)  # Python's own exit would abort inside the training thread.


class _SimulatedWorkers:
    """Workers that each take `step_s` for a step, and send whenever their window allows it."""

    def __init__(self, address: str, step_s: float) -> None:
        self._step_s = step_s
        self._rng = np.random.default_rng(0)
        self._address = address
        self._messages: dict[int, bytes] = {}
        self.sent_bytes = 0
        self.received_bytes = 0
        self.fragments = 0
        self.arrivals_s: defaultdict[int, list[float]] = defaultdict(list)  # by weights' version

    async def work(self) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(self._address, options) as channel:
            call: Any = channel.stream_stream("/corral.v1.Learner/Rollout")()
            for body in (Hello((0,), is_essential=True), Report(behaviors=(_SPEC,))):
                await call.write(encode_request(body).SerializeToString())
            window = SendWindow(players=1)
            window.record_message_size(_AGENTS)
            async for data in call:
                self._handle_messages(data, window)
                steps = self._fragment_steps(window)
                while window.granted_steps and not window.is_full(0):
                    if self._step_s:
                        await asyncio.sleep(steps * self._step_s * self._rng.uniform(0.5, 1.5))
                    window.record_sent(steps)
                    message = self._message(steps)
                    await call.write(message)
                    self.sent_bytes += len(message)
                    self.fragments += 1

    def _fragment_steps(self, window: SendWindow) -> int:
        """Size a fragment as a real worker of this speed would."""
        steps: float = window.fragment_steps(unsent_s=window.steps * self._step_s / 4)
        if self._step_s:
            steps = min(steps, window.send_interval_s / self._step_s)
        return math.ceil(steps / _AGENTS) * _AGENTS

    def _handle_messages(self, data: bytes, window: SendWindow) -> None:
        message = RolloutResponse.FromString(data)
        self.received_bytes += len(data)
        for assignment in message.assignments.values():
            window.granted_steps = max(1, assignment.window_steps)
            window.send_interval_s = assignment.send_interval_s
        for fragments in message.acknowledged.values():
            window.acknowledge(fragments)
        for weights in message.weights.values():
            self.arrivals_s[weights.version].append(time.time())

    def _message(self, steps: int) -> bytes:
        if steps not in self._messages:
            rows = Fragment.zeros(steps, _SPEC)
            rows.observations[0][:] = np.random.default_rng(0).normal(size=(steps, 8))
            rows.agent[:] = np.arange(steps) % _AGENTS
            report = Report(deliveries=(Delivery(_SPEC.name, steps, rows),))
            self._messages[steps] = encode_request(report).SerializeToString()
        return self._messages[steps]


async def _measure(streams: int, buffer_size: int, seconds: float, rate: float) -> str:
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    finished_s = context.RawArray("d", _MAX_VERSIONS)
    pipe, far_end = context.Pipe()
    learner = context.Process(target=_serve, args=(buffer_size, finished_s, far_end), daemon=True)
    learner.start()
    workers = _SimulatedWorkers(pipe.recv(), streams / rate)
    process = psutil.Process(learner.pid)
    tasks = [asyncio.create_task(workers.work()) for _ in range(streams)]

    def counts() -> Any:
        pipe.send(True)
        traffic = workers.fragments, workers.sent_bytes / 1e6, workers.received_bytes / 1e6
        return np.array([*pipe.recv(), *traffic, sum(process.cpu_times()[:2]), time.time()])

    while len(workers.arrivals_s) < _WARM_UP_VERSIONS:
        await asyncio.sleep(0.1)
    await asyncio.sleep(_WARM_UP_S)
    before = counts()
    first_version = max(workers.arrivals_s) + 1
    peak = 0
    while time.time() < before[-1] + seconds or max(workers.arrivals_s) <= first_version:
        await asyncio.sleep(0.2)
        peak = max(peak, process.memory_info().rss)
    change = counts() - before
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    pipe.send(False)
    learner.join()

    steps, training, fragments, mb_in, mb_out, cores, _ = change / change[-1]
    publish_s = median(
        max(arrivals) - finished_s[version % _MAX_VERSIONS]
        for version, arrivals in workers.arrivals_s.items()
        if version >= first_version
    )
    return (
        f"| {streams} | {buffer_size:,} | {steps:,.0f} | {training:.0%} | {fragments:,.0f} "
        f"| {steps / (cores - training):,.0f} | {mb_in:.1f} | {mb_out:.1f} "
        f"| {1000 * publish_s:.0f} | {peak / 1e6:.0f} |"
    )


@click.command(help=__doc__)
@click.option("--streams", multiple=True, type=int, default=[1, 4, 16, 64, 256])
@click.option("--buffer-size", type=int, help="[default: 12,000 for each stream]")
@click.option("--seconds", default=6.0)
@click.option("--rate", default=float("inf"), help="The steps/s that all streams offer together.")
def _main(streams: list[int], buffer_size: int | None, seconds: float, rate: float) -> None:
    print(
        "| Streams | `buffer_size` | Steps/s | Training runs | Fragments/s "
        "| Steps per CPU second | MB/s in | MB/s out | Publishing, ms | MB |\n" + "|---" * 10 + "|"
    )
    for count in streams:
        print(
            asyncio.run(_measure(count, buffer_size or 12_000 * count, seconds, rate)), flush=True
        )


if __name__ == "__main__":
    _main()
