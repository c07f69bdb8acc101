"""A run as `Control.GetStats` describes it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ledger:
    """Where each of a behaviour's decisions went.

    Attributes:
        decisions: All that workers have reported, which is the sum of the rest.
        trained: Used by one finished update.
        buffered: Waiting for an update, or in the running one.
        not_training: Made past `max_steps` or under `--inference`.
        discarded: Lost, by reason.
    """

    decisions: int = 0
    trained: int = 0
    buffered: int = 0
    not_training: int = 0
    discarded: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class BehaviorStats:
    """How one behaviour's training stands.

    Attributes:
        step: Agent decisions that the trainer has taken in, over all resumes.
        max_steps: Where training ends.
        training: False past `max_steps` and under `--inference`.
        episodes: How many have finished since the learner started.
        mean_reward: Over the last 100 episodes; None before the first.
        episode_length: The mean number of decisions in those episodes.
        losses: Means over the last update, by TensorBoard tag.
        steps_per_s: Over the last 30 seconds.
        policy_version: How many updates the policy has had.
        lag: The mean age, in updates, of the last update's steps; None before the first.
        ledger: Where each decision went.
    """

    step: int
    max_steps: int
    training: bool
    episodes: int
    mean_reward: float | None
    episode_length: float | None
    losses: dict[str, float]
    steps_per_s: float
    policy_version: int
    lag: float | None
    ledger: Ledger


@dataclass(frozen=True)
class Summary:
    """What is written to TensorBoard every `summary_freq` steps.

    Attributes:
        behavior: Whose summary it is.
        step: A multiple of `summary_freq`.
        elapsed_s: Since the learner started.
        scalars: By TensorBoard tag.
    """

    behavior: str
    step: int
    elapsed_s: float
    scalars: dict[str, float]


@dataclass(frozen=True)
class RunStats:
    """How a run stands.

    Attributes:
        run_id: The run's name.
        state: `waiting` for the first agent, `training`, `inference` or `stopping`.
        elapsed_s: Since the learner started.
        workers: How many are connected.
        behaviors: Those that have appeared, by name.
        lessons: The current lesson of each environment parameter, from 0.
        history: The summaries since the cursor that was asked for, oldest first.
        cursor: Pass this next time to get only newer summaries.
    """

    run_id: str
    state: str
    elapsed_s: float
    workers: int
    behaviors: dict[str, BehaviorStats]
    lessons: dict[str, int]
    history: list[Summary]
    cursor: int
