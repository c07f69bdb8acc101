"""Stepping players with no learner."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress

from trainer_service.core.protocol import Engine, Lesson, Notice
from trainer_service.core.seeds import derive_seed
from workers.envs.environment import PlayerLeftError, PlayerSetup
from workers.envs.player import Player, stop_players
from workers.envs.selector import WakeableSelector
from workers.plan import PlayerHistory, PlayerPlan

_POLL_INTERVAL_S = 0.1


def step_players(
    plan: PlayerPlan,
    engine: Engine,
    lesson: Lesson,
    notify: Callable[[Notice], None],
    step: Callable[[Player, Lesson], None],
) -> Generator[None]:
    """Call `step` for each player and then yield, until closed or until the Editor stops playing.

    `plan.env.seed` must be set. `lesson` gives the environment parameters.

    Raises:
        CorralError: A player cannot be run.
    """
    with ExitStack() as stack:
        selector, players = stack.enter_context(closing(WakeableSelector())), list[Player]()
        stack.callback(stop_players, players)
        stack.enter_context(suppress(PlayerLeftError))
        for number in plan.env.player_numbers:
            seed = derive_seed(plan.env.seed, number)
            setup = PlayerSetup(plan, number, seed, engine, selector, notify)
            players.append(Player(setup, lesson, PlayerHistory()))
        while True:
            for player in players:
                step(player, lesson)
            yield
            selector.wait(_POLL_INTERVAL_S)
