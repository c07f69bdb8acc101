"""One of the games as a Unity build."""

import argparse

from benchmarks.self_play.brawl import Brawl
from trainer_service.core.simulation import SyncEnvironment
from workers.scenes.simulation import Simulation
from workers.scenes.unity_client import play


def _build(game: str, seed: int) -> SyncEnvironment:
    if game == "brawl":
        return Simulation(Brawl, seed)
    from benchmarks.self_play.board_games import BoardGame

    return BoardGame(game, seed)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("--game", required=True)
    options = parser.parse_known_args()[0]
    play(lambda seed, _areas: _build(options.game, seed), options.mlagents_port)


if __name__ == "__main__":
    _main()
