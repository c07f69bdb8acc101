"""Runs on the numbered player, judged from its diaries."""

import numpy as np

from tests.support.in_process import run_settings
from tests.support.player import read_diary, reward_for
from tests.support.processes import TEST_PLAYER, make_build


def numbered(tmp_path, *arguments, env=None, **sections):
    build = make_build(tmp_path, TEST_PLAYER)
    env = {"env_path": str(build), "env_args": list(map(str, arguments))} | (env or {})
    return run_settings(tmp_path, env, **sections)


def decisions(run, behavior, players=(0,)):
    """Map each (player, number of an observation) to the action that the player got."""
    return {
        (player, entry["number"]): entry["action"]
        for player in players
        for entry in read_diary(run.folder.logs, player)
        if entry.get("behavior") == behavior
    }


def trained_steps(updates):
    """List ((player, number), action) for each step, having checked what follows it."""
    steps = []
    for update in updates:
        rows = update.rows
        now = update.decision
        then = update.outcome
        players = rows.observations[0][:, 0]
        numbers, previous = rows.observations[1].T
        np.testing.assert_array_equal(previous[then], numbers[now])
        np.testing.assert_array_equal(players[then], players[now])
        np.testing.assert_array_equal(rows.reward[then], reward_for(numbers[now]))
        continuous = rows.continuous[:, 0].clip(-3, 3) / 3
        for row in now:
            key = (int(players[row]), int(numbers[row]))
            steps.append((key, [continuous[row], rows.discrete[row, 0]]))
    return steps


def lives(logs, player=0):
    """List the process id of each start of a player."""
    return [entry["pid"] for entry in read_diary(logs, player) if "pid" in entry]


def count_decisions(logs, players=(0,)):
    return sum("action" in entry for player in players for entry in read_diary(logs, player))
