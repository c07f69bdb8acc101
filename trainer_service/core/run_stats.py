"""A run as the Control service describes it."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Ledger:
    """Where each of a behaviour's decisions went.

    Attributes:
        decisions: All that workers have reported, which is the sum of the rest.
        trained: Used by one finished update.
        buffered: Waiting for an update, or in the running one.
        not_training: Made after training ended, under `--inference`, or by a self-play opponent.
        discarded: Lost, by reason.
    """

    decisions: int = 0
    trained: int = 0
    buffered: int = 0
    not_training: int = 0
    discarded: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BehaviorStats:
    """How one behaviour's training stands.

    Attributes:
        step: Agent decisions that the trainer has taken in, over all resumes.
        max_steps: Where training ends.
        training: False past `max_steps` or `target_reward`, and under `--inference`.
        episodes: How many have finished, over all resumes.
        mean_reward: Over the last 100 episodes; None before the first.
        episode_length: The mean number of decisions in those episodes.
        losses: Means over the last update, by TensorBoard tag.
        steps_per_s: Over the last 30 seconds.
        policy_version: How many updates the policy has had.
        lag: The mean age, in updates, of the last update's steps; None before the first.
        ledger: Where each decision went.
        mean_group_reward: Over the groups that ended within the last 100 episodes, if any did.
        elo: Its rating, under self-play.
        reached_target: Whether training has ended at `target_reward`.
    """

    step: int
    max_steps: int
    training: bool
    episodes: int
    mean_reward: float | None = None
    episode_length: float | None = None
    losses: dict[str, float]
    steps_per_s: float
    policy_version: int
    lag: float | None = None
    ledger: Ledger
    mean_group_reward: float | None = None
    elo: float | None = None
    reached_target: bool = False


@dataclass(frozen=True)
class Summary:
    """What is written to TensorBoard every `summary_freq` steps.

    Attributes:
        behavior: Whose summary it is.
        step: A multiple of `summary_freq`.
        elapsed_s: The run's clock.
        scalars: By TensorBoard tag.
    """

    behavior: str
    step: int
    elapsed_s: float
    scalars: dict[str, float]


@dataclass(frozen=True)
class WorkerTime:
    """A worker's last 30 seconds, in shares. For the rest it was paused or starting.

    Attributes:
        environment: Waiting for the simulation, and reading and writing its messages.
        inference: Running the policy, loading its weights and recording its steps.
        waiting: Holding a player until the learner has taken earlier steps.
    """

    environment: float = 0.0
    inference: float = 0.0
    waiting: float = 0.0


@dataclass(frozen=True)
class TimeUse:
    """Where a run's last 30 seconds went.

    Attributes:
        workers: The mean over the workers.
        updating: The learner's share in updates, for its busiest behaviour.
        limit: What sets the pace: `environment`, `inference`, `updating` or `network`. It is empty
            while nothing is running.
    """

    workers: WorkerTime = WorkerTime()
    updating: float = 0.0
    limit: str = ""


@dataclass(frozen=True, kw_only=True)
class PlayerStats:
    """How one player is doing.

    Attributes:
        number: As in the name of its log.
        connected: False until its first step, and after it has left, gone quiet or been lost.
        steps: Agent decisions since its worker started.
        steps_per_s: Over the last 30 seconds.
        restarts: How often its worker has started it again.
    """

    number: int
    connected: bool
    steps: int
    steps_per_s: float
    restarts: int


@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """How one worker is doing.

    Attributes:
        name: A restarted worker keeps it.
        host: Its Ray node's address, or else its machine's name.
        connected_s: Since it last joined.
        restarts: How often a worker of this name had joined before.
        steps_per_s: The sum over its players.
        time: Where its time goes.
        players: Those that it hosts.
    """

    name: str
    host: str
    connected_s: float
    restarts: int
    steps_per_s: float
    time: WorkerTime
    players: list[PlayerStats]


@dataclass(frozen=True)
class LessonStats:
    """An environment parameter's current lesson.

    Attributes:
        name: As in the configuration.
        value: Such as `4.5` or `uniform(0.5, 10)`.
    """

    name: str
    value: str


@dataclass(frozen=True, kw_only=True)
class RunStats:
    """How a run stands.

    Attributes:
        run_id: The run's name.
        state: `waiting` for agents, `training`, `inference`, `paused` or `stopping`.
            A run that has ended is `finished` if the behaviours in its scene reached `max_steps` or
            `target_reward`, and otherwise `stopped`. The folder of one that did not end in good
            order says `failed` or `killed`.
        elapsed_s: Since the learner started, plus that of the checkpoint that it resumed from.
        workers: How many are connected.
        behaviors: Those that have appeared, by name.
        lessons: The current lesson of each environment parameter, from 0.
        history: The summaries since the cursor that was asked for, oldest first.
        cursor: Pass this next time to get only newer summaries.
        time: Where the time goes, and what limits the run.
        parameters: The environment parameters and settings that were set by hand and are in force.
        current_lessons: The name and the value of each of `lessons`.
    """

    run_id: str
    state: str
    elapsed_s: float
    workers: int
    behaviors: dict[str, BehaviorStats]
    lessons: dict[str, int]
    history: list[Summary]
    cursor: int
    time: TimeUse
    parameters: dict[str, float]
    current_lessons: dict[str, LessonStats] = field(default_factory=dict)


def as_ended(stats: RunStats, ending: str | None) -> RunStats:
    """Restate the last figures of a run that is over.

    Args:
        stats: Those figures.
        ending: Why it ended, as in `result.json`.
    """
    behaviors = stats.behaviors.values()
    has_finished = behaviors and all(b.step >= b.max_steps or b.reached_target for b in behaviors)
    state = "killed" if ending is None else "stopped"
    if has_finished or ending in ("max_steps", "target_reward"):
        state = "finished"
    state = "failed" if ending == "error" else state
    return replace(stats, state=state, workers=0, time=TimeUse())
