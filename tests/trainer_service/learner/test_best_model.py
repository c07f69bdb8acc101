"""The best model, the target reward, and what a run says of itself."""

import csv
import json

import pytest

from tests.support.in_process import SMALL, run_settings, running, shipped_settings, train
from trainer_service.core.stats.run_stats import Summary
from trainer_service.runs.checkpoint import read_checkpoint, read_newest
from trainer_service.runs.metadata import find_checkpoints
from trainer_service.runs.reading.status import read_last_stats
from trainer_service.saving.export import export_checkpoint
from trainer_service.stats.csv_writer import CsvWriter


def result_of(run):
    return json.loads(run.folder.result.read_text())


def test_a_target_ends_the_run_but_only_in_the_last_lesson(tmp_path):
    run = train(shipped_settings(tmp_path, "builtin:ferry", {"target_reward": 0.5}))
    stats = run.learner.final_stats()
    result = result_of(run)
    ferry = stats.behaviors["Ferry"]
    assert (stats.state, stats.lessons, ferry.reached_target) == ("finished", {"distance": 1}, True)
    assert ferry.step < ferry.max_steps
    assert (result["stopped_by"], result["seed"], result["error"]) == ("target_reward", 1, None)
    assert result["behaviors"]["Ferry"]["best"]["score"] >= 0.5
    assert {"corral", "torch", "python"} < result["versions"].keys()


def sail(tmp_path, distance, options=None, **own):
    """From a distance of 500 the pier is out of reach, and every return is -0.4."""
    settings = run_settings(
        tmp_path, None, own, options, environment_parameters={"distance": distance}
    )
    return train(settings)


def test_episodes_from_before_a_resume_do_not_reach_a_target_after_it(tmp_path):
    assert sail(tmp_path, 0.0).behavior("Ferry").mean_reward > -0.25
    resumed = sail(tmp_path, 500, {"resume": True}, max_steps=5000, target_reward=-0.35)
    assert result_of(resumed)["stopped_by"] == "max_steps"


def test_the_best_model_outlives_a_collapse_a_resume_and_rotation(tmp_path):
    saved_step = sail(tmp_path, 0.0).behavior("Ferry").step
    own = {"max_steps": 12_000, "checkpoint_interval": 3000, "keep_checkpoints": 1}
    run = sail(tmp_path, 500, {"resume": True}, **own)
    metadata = (best := read_checkpoint(run.folder.best_checkpoint("Ferry"))).metadata
    assert metadata.score.mean > -0.25 > run.behavior("Ferry").mean_reward
    assert metadata.step <= saved_step
    assert len(find_checkpoints(run.folder.behavior("Ferry"))) == 1
    model = export_checkpoint(best)
    assert (
        run.folder.model("Ferry", best=True).read_bytes()
        == model
        != run.folder.model("Ferry").read_bytes()
    )


def test_the_result_says_that_a_run_goes_on_or_what_ended_it(tmp_path):
    with running(run_settings(tmp_path, behavior={"max_steps": 10**9})) as run:
        run.wait_for(lambda: run.behavior("Ferry"))
        run.learner.checkpoint()
        assert result_of(run)["stopped_by"] is None
        assert read_last_stats(run.folder).state == "killed", "if this were its last save"
        run.learner.outcome.fail(ValueError("broken"))
    assert (result_of(run)["stopped_by"], result_of(run)["error"]) == ("error", "broken")
    assert read_last_stats(run.folder).state == "failed"


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("trainer", ["poca", "sac"])
def test_a_resume_goes_on_from_its_checkpoint_in_the_weights_and_the_table(tmp_path, trainer):
    own = {"trainer_type": trainer, "checkpoint_interval": 2000}
    if trainer == "sac":
        extra = {"steps_per_update": 20, "save_replay_buffer": True, "buffer_init_steps": 1000}
        own["hyperparameters"] = SMALL["hyperparameters"] | extra | {"buffer_size": 9000}
        del own["hyperparameters"]["num_epoch"]
    first = train(run_settings(tmp_path, behavior=own | {"max_steps": 4000})).folder
    find_checkpoints(first.behavior("Ferry"))[-1].unlink()  # As if it had been killed.
    saved = read_newest(first.behavior("Ferry"))

    def resume(max_steps):
        behavior = own | {"max_steps": max_steps}
        train(run_settings(tmp_path, behavior=behavior, options={"resume": True}))
        return read_newest(first.behavior("Ferry")).tensors

    assert all((saved.tensors[name] == tensor).all() for name, tensor in resume(1).items())
    assert {row["step"] for row in table(first.stats_csv)} == {"1000", "2000"}
    # SAC would have waited for another 1,000 steps, without its replay buffer.
    assert resume(3000)["adam.step"] > saved.tensors["adam.step"]
    lengths = [
        r["step"] for r in table(first.stats_csv) if r["tag"] == "Environment/Episode Length"
    ]
    assert lengths == ["1000", "2000", "3000"]


def test_names_stay_text_in_the_table_and_a_torn_line_is_dropped(tmp_path):
    writer = CsvWriter(record := tmp_path / "curves.log", path := tmp_path / "stats.csv")
    writer.begin("=A", 0, "")
    for name, step in (("=A", 1), ("B", 2), ("=A", 2)):
        writer.write(Summary(name, step, 0.5, {'@x,"ü"\n': -0.25}), {})
    for file in (record, path):
        file.write_bytes(file.read_bytes() + b"B,3,0.500,tag,0.")
    CsvWriter(record, path).begin("=A", 1, "")
    assert sorted(tmp_path.iterdir()) == [record, path]
    assert [list(row.values()) for row in table(path)] == [
        ["'=A", "1", "0.500", '\'@x,"ü" ', "-0.25"],
        ["B", "2", "0.500", '\'@x,"ü" ', "-0.25"],
    ]
