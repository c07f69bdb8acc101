"""The statistics of a run, as the Control service and `corral.Client` return them."""

from dataclasses import dataclass, field, replace

from trainer_service.core.scoring.limits import Limit
from trainer_service.core.scoring.score import Score

MAX_TABLE_ROWS = 256
"""How many continuous actions, branches, and choices of a branch a behaviour's figures list."""


@dataclass(frozen=True)
class Ledger:
    """Accounts for each of a behaviour's decisions.

    Attributes:
        decisions: The total that workers have reported, which is the sum of the other fields.
        trained: Decisions used by a finished update.
        buffered: Decisions waiting for an update, or in the running update.
        not_training: Decisions made after training ended, under `--inference`, or by a self-play
            opponent.
        discarded: Lost decisions, by reason.
    """

    decisions: int = 0
    trained: int = 0
    buffered: int = 0
    not_training: int = 0
    discarded: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """A reason why a behaviour may not be learning.

    Attributes:
        code: A stable name, such as `no-reward`.
        severity: `warning`, or `note` for what may well be intended.
        message: The evidence, and what to do about it.
    """

    code: str
    severity: str
    message: str


@dataclass(frozen=True)
class SensorStats:
    """One sensor's values, with pixels from 0 to 1.

    Attributes:
        min: The least value that has been sampled since the learner started, and likewise `max`.
        mean: The mean over about the last 10,000 steps.
        std: How much one of the sensor's entries typically varies over those steps.
    """

    name: str
    min: float
    max: float
    mean: float
    std: float


@dataclass(frozen=True)
class ActionStats:
    """One continuous action as Unity receives it, measured like a sensor.

    Attributes:
        saturation: The share of the steps in which the action is within 1% of -1 or 1.
        change: The mean size of the action's change from one decision to the next, noise included.
    """

    min: float
    max: float
    mean: float
    std: float
    saturation: float
    change: float | None = None


@dataclass(frozen=True)
class BranchStats:
    """How often each choice of a discrete branch is taken and masked, as shares of recent steps.

    Attributes:
        likeliest: How often deterministic play would take each choice. Empty until it is measured.
        change: The share of the decisions whose choice differs from the previous decision's.
    """

    taken: list[float]
    masked: list[float]
    likeliest: list[float] = field(default_factory=list)
    change: float | None = None


@dataclass(frozen=True)
class WinRate:
    """A behaviour's last games against one outside model.

    Attributes:
        share: The share of the points, with a draw as half a win, averaged over the sides.
    """

    model: str
    share: float
    games: int


@dataclass(frozen=True)
class Matchup:
    """How the policy did against one opponent, in the training that led up to a step.

    Attributes:
        share: The share of the points. A win by twice the margin counts twice.
    """

    step: int
    opponent: str
    share: float
    games: int


@dataclass(frozen=True)
class SelfPlayStats:
    """A behaviour's teams and opponents.

    Attributes:
        learning_team: The team whose turn it is in the run. It may be another behaviour's.
        opponent_ratings: The Elo ratings of the past policies that are opponents, oldest first.
        all_teams_learn: Whether the other teams learn too, wherever they play the present policy.
        opponent_steps: The steps of those past policies.
        matchups: Who beats whom, by opponent and then by step.
    """

    teams: list[int]
    opponent_ratings: list[float]
    learning_team: int | None = None
    all_teams_learn: bool = False
    opponent_steps: list[int] = field(default_factory=list)
    matchups: list[Matchup] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class BehaviorStats:
    """The training progress of one behaviour.

    Attributes:
        step: Agent decisions that the trainer has taken in, over all resumes.
        max_steps: The step at which training ends. It moves during a run that ends at `max_time`
            or once it has stopped improving.
        training: False past `max_steps` or `target_reward`, and under `--inference`.
        episodes: Finished episodes, over all resumes.
        mean_reward: The mean over the last 100 episodes to begin, or over one for each agent if
            that is more. None until the first episodes have all ended.
        episode_length: The mean number of decisions in those episodes.
        losses: Means over the last update, by TensorBoard tag.
        steps_per_s: The rate over the last 30 seconds.
        policy_version: How many updates the policy has had.
        lag: The mean age, in updates, of the last update's steps; None before any update.
        ledger: Where each decision went.
        mean_group_reward: The mean over the groups that ended within those episodes, or None if
            no group did.
        elo: The behaviour's Elo rating under self-play, and otherwise None.
        reached_target: Whether training has ended at `target_reward`.
        findings: The findings that apply now, warnings first.
        statistics: The last update's figures other than its losses, by TensorBoard tag.
        sensors: Figures of each sensor. Empty before the first update.
        actions: Figures of up to 256 continuous actions. Empty before the first update.
        branches: Figures of up to 256 discrete branches, each with up to 256 choices. Empty before
            the first update.
        reward_std: The standard deviation of the returns behind `mean_reward`.
        self_play: None without self-play.
        score: The score of the same episodes as `mean_reward`, with group reward. Under self-play
            it is the rating, and None while no game has had a winner.
        is_too_early: Whether too few steps have been examined for a lack of findings to mean
            anything.
        limits: The bounds on the stats of `score`.
        steered_reward: The estimated part of `score` that comes from steered parameters' rewards.
        win_rates: Against each outside model that has been played.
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
    findings: list[Finding] = field(default_factory=list)
    statistics: dict[str, float] = field(default_factory=dict)
    sensors: list[SensorStats] = field(default_factory=list)
    actions: list[ActionStats] = field(default_factory=list)
    branches: list[BranchStats] = field(default_factory=list)
    reward_std: float | None = None
    self_play: SelfPlayStats | None = None
    score: Score | None = None
    is_too_early: bool = False
    limits: list[Limit] = field(default_factory=list)
    steered_reward: float = 0.0
    win_rates: list[WinRate] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    """The scalars that are written to TensorBoard every `summary_freq` steps.

    Attributes:
        behavior: The behaviour's name.
        step: A multiple of `summary_freq`.
        elapsed_s: `RunStats.elapsed_s` at the time of the summary.
        scalars: Values by TensorBoard tag.
    """

    behavior: str
    step: int
    elapsed_s: float
    scalars: dict[str, float]


@dataclass(frozen=True)
class WorkerTime:
    """Fractions of a worker's last 30 seconds. For the remainder it was paused or starting.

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
        updating: The fraction of time that the learner's busiest behaviour spent in updates.
        limit: The bottleneck: `environment`, `inference`, `updating` or `network`. Empty while
            nothing is running.
    """

    workers: WorkerTime = WorkerTime()
    updating: float = 0.0
    limit: str = ""


@dataclass(frozen=True, kw_only=True)
class PlayerStats:
    """The status of one player.

    Attributes:
        number: The player's number, as in the name of its log file.
        connected: False until the player's first step, and after it left, went quiet or was lost.
        steps: Agent decisions since the player's worker started.
        steps_per_s: The rate over the last 30 seconds.
        restarts: How often the worker has restarted the player.
        silent_s: How long the worker has been waiting for the connected player's next message.
    """

    number: int
    connected: bool
    steps: int
    steps_per_s: float
    restarts: int
    silent_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """The status of one worker.

    Attributes:
        name: The worker's name, which stays the same after a restart.
        host: The address of the worker's Ray node, or else the name of its machine.
        connected_s: Seconds since the worker last joined.
        restarts: How often a worker of this name had joined before.
        steps_per_s: The sum over the worker's players.
        time: Where the worker's time goes.
        players: The players that the worker hosts.
        build: A fingerprint of the build's files, and after a + of its arguments. Empty for the
            Editor.
        mean_rewards: By behaviour, the score of the worker's last 100 episodes.
        lag: How many updates old the worker's policy was when its last steps arrived.
        last_error: The first line of the worker's last warning.
    """

    name: str
    host: str
    connected_s: float
    restarts: int
    steps_per_s: float
    time: WorkerTime
    players: list[PlayerStats]
    build: str = ""
    mean_rewards: dict[str, float] = field(default_factory=dict)
    lag: int | None = None
    last_error: str = ""


@dataclass(frozen=True)
class WorkerTrouble:
    """Why a worker, or one of its players, gives no steps.

    Attributes:
        worker: The worker's name.
        has_left: Whether the worker has failed or been refused. It is then listed until a worker
            of its name joins, or until it is removed.
    """

    worker: str
    host: str
    reason: str
    has_left: bool = False

    def describe(self) -> str:
        if self.has_left:
            return f"{self.worker} on {self.host} has left: {self.reason}"
        return f"{self.worker} on {self.host}: {self.reason}"


@dataclass(frozen=True)
class LessonStats:
    """An environment parameter's current lesson.

    Attributes:
        name: The lesson's name in the configuration.
        value: The parameter's value or sampler, such as `4.5` or `uniform(0.5, 10)`.
    """

    name: str
    value: str


@dataclass(frozen=True, kw_only=True)
class RunStats:
    """The status of a run.

    Attributes:
        run_id: The run's name.
        state: `waiting` for agents, `training`, `inference`, `paused` or `stopping`.
            A run that has ended is `finished` if the behaviours in its scene reached the end of
            their training, and otherwise `stopped`. The folder of a run that did not end cleanly
            says `failed` or `killed`.
        elapsed_s: Seconds since the learner started, plus the elapsed time of a resumed checkpoint.
        workers: The number of connected workers.
        behaviors: The behaviours that players have announced, by name.
        lessons: The index of each environment parameter's current lesson, from 0.
        history: The summaries since the cursor that was asked for, oldest first.
        cursor: Pass this next time to get only newer summaries.
        time: Where the time goes, and what limits the run.
        parameters: The environment parameters and settings that were set during the run and apply.
        current_lessons: The name and the value of each of `lessons`.
        troubles: The workers that are stuck, or have failed or been refused, in a live run.
        steered: The present value of each environment parameter that a limit steers.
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
    troubles: list[WorkerTrouble] = field(default_factory=list)
    steered: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Frames:
    """What one camera or grid has last seen, as a PNG file of up to four frames side by side."""

    behavior: str
    sensor: str
    png: bytes = field(repr=False)


def final_stats(stats: RunStats, ending: str | None) -> RunStats:
    """Convert a run's last live statistics into its final ones.

    Args:
        ending: Why the run ended, as in `result.json`. None if the run was killed.
    """
    behaviors = stats.behaviors.values()
    are_done = [each.step >= each.max_steps or each.reached_target for each in behaviors]
    if ending == "error":
        state = "failed"
    elif ending in ("max_steps", "max_time", "plateau", "target_reward") or (
        are_done and all(are_done)
    ):
        state = "finished"
    elif ending is None:
        state = "killed"
    else:
        state = "stopped"
    return replace(stats, state=state, workers=0, time=TimeUse(), troubles=[])
