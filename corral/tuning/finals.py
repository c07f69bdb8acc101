"""Ranking the finished trials of a self-play search, by playing them against each other."""

from collections.abc import Mapping

from corral.tuning.planning import TrialPlanner
from corral.tuning.records import SearchRecord
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.confidence import Estimate
from trainer_service.core.scoring.tally import Games

_GAMES_PER_TRIAL = 400


def needs_finals(search: SearchRecord, planner: TrialPlanner) -> bool:
    """Whether some finished trials of a self-play search have yet to play each other."""
    finalists = search.in_state("finished")
    have_played = all(trial.share for trial in finalists)
    return planner.ranks_by_games and len(finalists) > 1 and not have_played


def play_finals(
    search: SearchRecord, planner: TrialPlanner, environ: Mapping[str, str]
) -> dict[str, Estimate]:
    """Return each finished trial's share of the points, by name, or raise `CorralError`."""
    # These import ONNX Runtime, which a search without self-play never needs.
    from corral.evaluation.matches import play_tournament
    from corral.evaluation.session import EvaluationRequest, Session

    folders = {trial.name: planner.folder / trial.name for trial in search.in_state("finished")}
    for folder in folders.values():
        if not folder.is_dir():
            raise CorralError(
                f"The trials must play each other, and {folder} is not on this machine. Copy the "
                "trials' folders here, and give the same command with --resume."
            )
    sections = planner.settings.model_dump(mode="json", include={"env_settings", "engine_settings"})
    sections["env_settings"] |= {"base_port": None, "seed": search.seed}
    first = str(next(iter(folders.values())))
    request = EvaluationRequest(
        sources=[first], episodes=_GAMES_PER_TRIAL, flags=sections, environ=environ
    )
    session = Session(request)
    lineups = {name: session.load([str(folder)]) for name, folder in folders.items()}
    with session.running():
        results = play_tournament(session, lineups)
    return {name: sum(row.values(), Games()).weighted_share for name, row in results.items()}
