"""The study behind `corral tune`: pruning, drawing and storage, with no training."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from corral.tuning.ranges import Range
from corral.tuning.records import Measurement, SearchRecord
from corral.tuning.study import open_study, read_search
from tests.support.processes import ROOT, python
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.confidence import Estimate

RANGES = ["learning_rate=1e-7..1e-2", "num_layers=1..3", "normalize=true,false"]
SEARCH = SearchRecord(ranges=list(map(Range.parse, RANGES)), seed=1)


def resume(folder):
    return open_study(folder, read_search(folder))


def play(study, score, *, standard_error=0.01, lessons=0, name=None, percents=(20, 40, 80, 100)):
    """Report one score at each point until the trial ends, and return the trial's record."""
    name = name or study.ask().name
    for percent in percents:
        measurement = Measurement(
            percent=percent, score=score, standard_error=standard_error, lessons=lessons
        )
        if study.report(name, measurement):
            break
    return study.trial(name)


def test_a_trial_is_pruned_against_the_trials_from_before_a_resume(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        assert play(study, 1.0).state == "finished"
    with resume(tmp_path) as study:
        behind = play(study, 0.0, percents=(5, 10, 15, 22, 25))
    assert behind.state == "stopped early"
    assert behind.progress.percent == 22


def test_a_resumed_trial_keeps_its_values_and_is_judged_at_its_next_rung(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        play(study, 1.0)
        interrupted = play(study, 1.0, percents=(20, 30))
    with resume(tmp_path) as study:
        assert study.record().in_state("unfinished") == [interrupted]
        resumed = play(study, 0.0, name=interrupted.name, percents=(20, 30, 35, 40, 45))
    assert resumed.state == "stopped early"
    assert resumed.progress.percent == 40


def test_a_trial_that_is_not_clearly_behind_is_not_pruned(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        play(study, 1.0, standard_error=0.1)
        # The difference has a standard error of 0.141, so the line is at 0.717.
        assert play(study, 0.73, standard_error=0.1).state == "finished"
        assert play(study, 0.70, standard_error=0.1).state == "stopped early"


def test_a_trial_in_the_better_half_is_not_pruned_however_far_the_leader_is(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        for score in (0.0, 0.1, 9.0):
            play(study, score)
        assert play(study, 1.0).state == "finished"


def test_a_trial_is_compared_with_what_others_scored_at_the_same_stage(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        late_learner = play(study, 0.01, percents=(20,))
        play(study, 9.0, name=late_learner.name)
        assert play(study, 0.0).progress.percent == 40


def test_a_later_lesson_outranks_any_score(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        play(study, 100.0)
        assert play(study, -5.0, lessons=1).state == "finished"
        assert [trial.name for trial in study.record().ranking()] == ["trial-2", "trial-1"]


def test_a_resumed_search_draws_new_values(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        first = study.ask()
    with resume(tmp_path) as study:
        assert study.ask().values["learning_rate"] != first.values["learning_rate"]


def test_everything_is_stored_in_a_folder_of_any_name(tmp_path):
    folder = tmp_path / "50%20 #é {SCHEMA_VERSION}"
    folder.mkdir()
    with open_study(folder, SEARCH) as study:
        play(study, 1.0)
        play(study, 0.0)
        study.fail(study.ask().name, "The player crashed.")
        study.ask()
        study.set_shares({"trial-1": Estimate(0.6, 0.5, 0.7, 400)})
        record = study.record()
    states = [trial.state for trial in record.trials]
    assert states == ["finished", "stopped early", "failed", "unfinished"]
    assert record.trials[0].share.mean == 0.6
    assert record.trials[2].error == "The player crashed."
    assert read_search(folder) == record

    (folder / "study.db").write_bytes(b"not a database" * 100)
    with pytest.raises(CorralError, match=r"study\.db is damaged .* delete the file"):
        read_search(folder)
    (folder / "study.db").unlink()
    with resume(folder) as study:
        assert study.record() == record


def test_a_study_of_release_0_2_0_keeps_every_trial(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/search-0.2.0", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "trials.json").read_text())["trials"]
    with resume(tmp_path) as study:
        assert study.ask().name == "trial-6"
    (tmp_path / "trials.json").unlink()
    for old, new in zip(stored, read_search(tmp_path).trials[:5], strict=True):
        assert (new.name, new.values, new.state) == (old["name"], old["values"], old["state"])
        if old["progress"]:
            assert new.progress.score == old["progress"]["score"]


def change_database(folder, statement):
    with closing(sqlite3.connect(folder / "study.db")) as connection, connection:
        assert connection.execute(statement).rowcount == 1


def test_a_trial_that_was_killed_between_its_draws_gets_its_other_values(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        whole = study.ask()
    change_database(tmp_path, "DELETE FROM trial_params WHERE param_name = 'normalize'")
    with resume(tmp_path) as study:
        (mended,) = study.record().in_state("unfinished")
    assert mended.values.keys() == whole.values.keys()
    assert mended.values["learning_rate"] == whole.values["learning_rate"]


def test_a_stored_database_cannot_name_a_plugin(tmp_path):
    with open_study(tmp_path, SEARCH) as study:
        study.ask()
    choices = {"name": "CategoricalDistribution", "attributes": {"choices": ["a:X", "b:X"]}}
    change_database(
        tmp_path,
        f"UPDATE trial_params SET distribution_json = '{json.dumps(choices)}' "
        "WHERE param_name = 'normalize'",
    )
    with pytest.raises(CorralError, match="is damaged"):
        read_search(tmp_path)


WRITE_FOR_EVER = f"""
import pathlib
from corral.tuning.ranges import Range
from corral.tuning.records import Measurement, SearchRecord
from corral.tuning.study import open_study
search = SearchRecord(ranges=list(map(Range.parse, {RANGES})), seed=1)
with open_study(pathlib.Path(), search) as study:
    while True:
        name = study.ask().name
        study.report(name, Measurement(percent=100))
        print(name, "has finished", flush=True)
"""


def test_a_study_that_is_killed_while_it_writes_keeps_its_results(commands, tmp_path):
    started = commands.start(program=python(WRITE_FOR_EVER))
    started.wait_to_say("trial-3 has finished")
    started.process.kill()
    started.finish()
    with resume(tmp_path) as study:
        assert len(study.record().in_state("finished")) >= started.output.count("has finished")
        assert play(study, 1.0).state == "finished"
