"""A run as Prometheus metrics. Users' names appear only as label values, escaped."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from typing_extensions import override

from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import RunStats, Summary, WorkerStats

# By name: the help, then the labels besides `run`.
_METRICS = {
    "state": ("1 for the run's present state.", "state"),
    "workers": ("Connected workers.",),
    "steps_total": ("Agent decisions that the trainer has taken in.", "behavior"),
    "max_steps": ("The step at which training ends.", "behavior"),
    "episodes_total": ("Episodes finished.", "behavior"),
    "updates_total": ("Finished updates of the policy.", "behavior"),
    "score": ("The mean return with group reward, or the rating under self-play.", "behavior"),
    "mean_reward": ("The mean reward of the last 100 episodes to begin.", "behavior"),
    "mean_group_reward": ("The mean group reward within the last 100 episodes.", "behavior"),
    "elo": ("The rating under self-play.", "behavior"),
    "episode_length": ("The mean number of decisions in the last 100 episodes.", "behavior"),
    "policy_lag": ("The mean age of the last update's steps, in updates.", "behavior"),
    "discarded_steps_total": ("Decisions that were lost.", "behavior", "reason"),
    "finding": ("1 for each finding that holds.", "behavior", "code", "severity"),
    "summary": ("The newest value of each TensorBoard scalar.", "behavior", "tag"),
    "lesson": ("The current lesson, from 0.", "parameter"),
    "time_ratio": ("Each activity's share of the last 30 seconds.", "activity"),
    "limit": ("1 for the activity that limits the run's speed.", "activity"),
    "player_steps_total": ("Agent decisions since the worker started.", "worker", "player"),
    "player_restarts_total": ("Restarts since the worker started.", "worker", "player"),
}

_Sample = tuple[str, tuple[str, ...], float | None]
"""A metric's name, its labels' values, and its value if it has one yet."""


@dataclass(eq=False)
class RunCollector(Collector):
    """Reads the run's stats, workers and newest summaries at each scrape."""

    stats: Callable[[], RunStats]
    workers: Callable[[], Sequence[WorkerStats]]
    summaries: Callable[[], Mapping[str, Summary]]

    @override
    def collect(self) -> list[Metric]:
        run = self.stats()
        families = {}
        for name, (help_text, *label_names) in _METRICS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = family(f"corral_{name}", help_text, labels=["run", *label_names])
        for name, labels, value in self._samples(run):
            if value is not None:
                families[name].add_metric(list(map(printable, (run.run_id, *labels))), value)
        return list(families.values())

    def _samples(self, run: RunStats) -> Iterator[_Sample]:
        yield "state", (run.state,), 1
        yield "workers", (), run.workers
        if run.time.limit:
            yield "limit", (run.time.limit,), 1
        for activity, share in asdict(run.time.workers).items():
            yield "time_ratio", (activity,), share
        yield "time_ratio", ("updating",), run.time.updating
        for parameter, lesson in run.lessons.items():
            yield "lesson", (parameter,), lesson
        for name, behavior in run.behaviors.items():
            yield "steps_total", (name,), behavior.step
            yield "max_steps", (name,), behavior.max_steps
            yield "episodes_total", (name,), behavior.episodes
            yield "updates_total", (name,), behavior.policy_version
            yield "score", (name,), behavior.score.mean if behavior.score else None
            yield "mean_reward", (name,), behavior.mean_reward
            yield "mean_group_reward", (name,), behavior.mean_group_reward
            yield "elo", (name,), behavior.elo
            yield "episode_length", (name,), behavior.episode_length
            yield "policy_lag", (name,), behavior.lag
            for reason, steps in behavior.ledger.discarded.items():
                yield "discarded_steps_total", (name, reason), steps
            for finding in behavior.findings:
                yield "finding", (name, finding.code, finding.severity), 1
        for name, summary in self.summaries().items():
            for tag, value in summary.scalars.items():
                yield "summary", (name, tag), value
        for worker in self.workers():
            for player in worker.players:
                yield "player_steps_total", (worker.name, str(player.number)), player.steps
                yield "player_restarts_total", (worker.name, str(player.number)), player.restarts
