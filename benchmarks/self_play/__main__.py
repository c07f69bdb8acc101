"""Train games by self-play under --auto, and measure how far the models can be exploited."""

import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.race import make_build
from benchmarks.self_play.board_games import BEHAVIOR, exploitability, losses_to_perfect_player

_STEPS = {
    "kuhn_poker": 200_000,
    "leduc_poker": 500_000,
    "tic_tac_toe": 2_000_000,
    "brawl": 500_000,
}
_CORRAL = [sys.executable, "-m", "corral"]
_CHECKPOINTS = 10
_MATCH_GAMES = 1000


def _corral(command: Sequence[str], *words: object) -> str:
    line = [*command, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        raise click.ClickException(f"{shlex.join(line)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _train(command: Sequence[str], game: str, seed: int, run: Path, env: Sequence[str]) -> Path:
    """Train unless the run has a model already, and return the run."""
    steps = _STEPS[game]
    behavior = {
        "self_play": {"initial_elo": 1200},
        "max_steps": steps,
        "checkpoint_interval": steps // _CHECKPOINTS,
        "keep_checkpoints": _CHECKPOINTS // 2 + 1,
    }
    config = run.parent / f"{game}.yaml"
    config.write_text(json.dumps({"default_settings": behavior}))
    if not (run / "result.json").exists():
        location = "--results-dir", run.parent, "--run-id", run.name, "--force"
        _corral(command, "train", config, "--auto", "--seed", seed, *location, *env)
    return run


def _describe_board_game(game: str, run: Path) -> str:
    model = run / f"{BEHAVIOR}.onnx"
    if game == "tic_tac_toe":
        first, second = losses_to_perfect_player(game, model)
        return f"loses {first:.2%} as first and {second:.2%} as second to a perfect player"
    worst = max(exploitability(game, each) for each in (run / BEHAVIOR).glob("*[0-9].onnx"))
    return (
        f"exploitability {exploitability(game, model):.3f}, at most {worst:.3f} in the second half"
    )


@click.command(help=__doc__)
@click.option("--game", "games", type=click.Choice(list(_STEPS)), multiple=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3))
@click.option("--rival", help="In brawl, play the models of this command, such as old/bin/corral.")
@click.option("--output", type=click.Path(path_type=Path), default="results/self-play")
def _main(games: Sequence[str], seeds: Sequence[int], rival: str | None, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    for game in games or _STEPS:
        if game == "brawl" and not rival:
            print("brawl has no exact measure, and is skipped without --rival.")
            continue
        folder = output / game
        folder.mkdir(exist_ok=True)
        env = ["--env", make_build(folder, "benchmarks.self_play.player", ["--game", game])]
        training = ["--num-workers", "0", *env]
        for seed in seeds:
            run = _train(_CORRAL, game, seed, folder / str(seed), training)
            if rival and game == "brawl":
                other = _train(shlex.split(rival), game, seed, folder / f"rival-{seed}", training)
                match = "--versus", other, "--episodes", _MATCH_GAMES, "--json"
                (games_played,) = json.loads(_corral(_CORRAL, "evaluate", run, *match, *env))
                result = f"wins {games_played['wins'] / _MATCH_GAMES:.1%} against the rival"
            else:
                result = _describe_board_game(game, run)
            print(f"{game}, seed {seed}: {result}", flush=True)


if __name__ == "__main__":
    _main()
