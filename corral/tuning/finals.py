"""Ranking the finished trials of a self-play search, by playing them against each other."""

from collections.abc import Mapping

from corral.evaluation.matches import play_tournament
from corral.evaluation.session import EvaluationRequest, Session
from corral.tuning.planning import TrialPlanner
from corral.tuning.study import Study
from trainer_service.core.errors import CorralError

_GAMES = 400  # for each trial


def play_finals(study: Study, planner: TrialPlanner, environ: Mapping[str, str]) -> None:
    """Give each finished trial its `share`, or raise `CorralError`."""
    finalists = {each.name: each for each in study.trials if each.state == "finished"}
    if len(finalists) < 2 or all(each.share for each in finalists.values()):
        return
    folders = {name: planner.folder / name for name in finalists}
    for folder in folders.values():
        if not folder.is_dir():
            raise CorralError(
                f"The trials must play each other, and {folder} is not on this machine. Copy the "
                "trials' folders here, and give the same command with --resume."
            )
    sections = planner.settings.model_dump(mode="json", include={"env_settings", "engine_settings"})
    sections["env_settings"] |= {"base_port": None, "seed": study.seed}
    first = str(next(iter(folders.values())))
    request = EvaluationRequest(sources=[first], episodes=_GAMES, flags=sections, environ=environ)
    session = Session(request)
    lineups = {name: session.load([str(folder)]) for name, folder in folders.items()}
    with session.running():
        for name, games in play_tournament(session, lineups).items():
            finalists[name].share = games.share
