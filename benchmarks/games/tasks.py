"""The suite's tasks, with their targets and what others have published for them."""

from typing import NamedTuple


class Task(NamedTuple):
    """A public Gymnasium task, and the return that counts as having learned it.

    Attributes:
        env: `ID` or `MODULE:ID`, as `gymnasium.make` takes it.
        floor: About the return of random play, from which a gain is counted.
        steps: How long a run may take.
        episodes: How many of the last episodes make a mean return.
        is_held_out: Whether the task is kept for checking a recipe, and never used to choose one.
        published: Returns after 100,000 steps, of the task's version 4. The figures are from the
            result files of SimbaV2 (arXiv 2502.15280), which ran SAC too, and XQC (2509.25174).
    """

    env: str
    kind: str
    floor: float
    target: float
    steps: int
    episodes: int = 20
    copies: int = 10
    is_held_out: bool = False
    published: str = ""


TASKS = {
    "cheetah": Task(
        "HalfCheetah-v5", "physics", -200, 3000, 300_000, 10, published="SAC 6,156; XQC 8,597"
    ),
    "hopper": Task("Hopper-v5", "physics", 0, 1500, 200_000, published="SAC 1,103; XQC 2,828"),
    "ant": Task("Ant-v5", "physics", 0, 1500, 400_000, published="SAC 747; XQC 3,018"),
    "biped": Task("BipedalWalker-v3", "physics", -100, 200, 400_000),
    "lander": Task("LunarLander-v3", "physics", -200, 150, 150_000),
    "breakout": Task("MinAtar/Breakout-v1", "arcade", 0, 10, 400_000, 100),
    "doorkey": Task("minigrid:MiniGrid-DoorKey-6x6-v0", "rooms", 0, 0.8, 100_000, 100),
    "repeat": Task("popgym:popgym-RepeatPreviousEasy-v0", "memory", -0.5, 0.8, 250_000, 100),
    "arena": Task(
        "vizdoom.gymnasium_wrapper:VizdoomDefendCenter-v1", "pixels", 0, 8, 150_000, 40, 4
    ),
    "walker": Task(
        "Walker2d-v5", "physics", 0, 1500, 400_000, is_held_out=True, published="SAC 690; XQC 3,612"
    ),
    "pendulum": Task("InvertedDoublePendulum-v5", "physics", 50, 8000, 150_000, is_held_out=True),
    "invaders": Task("MinAtar/SpaceInvaders-v1", "arcade", 3, 40, 300_000, 100, is_held_out=True),
    "unlock": Task("minigrid:MiniGrid-Unlock-v0", "rooms", 0, 0.8, 150_000, 100, is_held_out=True),
    "first": Task(
        "popgym:popgym-RepeatFirstEasy-v0", "memory", -0.5, 0.8, 250_000, 100, is_held_out=True
    ),
    "basic": Task(
        "vizdoom.gymnasium_wrapper:VizdoomBasic-v1", "pixels", -200, 70, 50_000, 40, 4, True
    ),
}
