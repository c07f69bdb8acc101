"""Finding runs, and reading and thinning their curves."""

import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral import Client, CorralError, Summary
from corral.results.catalog import RunCatalog
from corral.results.comparison import ComparedRun, differing_settings
from corral.results.curves import Curve, Curves
from tests.support.processes import ROOT, make_build, posix_only
from trainer_service.stats.csv_writer import CsvWriter


def curve_of(values):
    return Curve(np.arange(len(values)), np.arange(len(values)), np.array(values, float))


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=300), st.integers(4, 40))
def test_a_thinned_curve_keeps_its_ends_and_extremes_in_order(values, points):
    steps, _, kept = curve_of(values).thinned(points)
    assert len(kept) <= points + 2
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    assert (np.diff(steps) > 0).all()
    assert (kept.min(), kept.max()) == (min(values), max(values))


def test_every_lone_spike_of_a_long_curve_survives():
    values = np.zeros(50_000)
    spikes = np.arange(123, 50_000, 997)
    values[spikes] = np.resize([1, -2, 3], len(spikes))
    assert set(spikes) < set(curve_of(values).thinned(240).steps)


def test_smoothing_averages_a_value_with_those_before_it():
    assert curve_of([0, 2, 4, 10]).smoothed(0.5).values.tolist() == [0, 1, 3, 7]


def test_curves_follow_a_file_that_grows_and_is_rewritten_by_a_resume(tmp_path):
    path = tmp_path / "curves.log"
    writer = CsvWriter(path, tmp_path / "stats.csv")
    curves = Curves()

    def read_after(*points):
        for step, value in points:
            writer.write(Summary("=A", step, step / 10, {'-a,"b"': value, "nan": np.nan}), {})
        curves.read_new_rows(path)
        return {key: curve.values.tolist() for key, curve in curves.by_key.items()}

    key = "=A", '-a,"b"'
    assert read_after() == {}
    assert read_after((1, 5), (2, 6)) == {key: [5, 6]}
    assert read_after((3, 7)) == {key: [5, 6, 7]}
    with path.open("a") as file:
        file.write("'=A,4,0.4,half written,1")
    assert read_after() == {key: [5, 6, 7]}
    writer.begin("=A", 1, "")
    assert read_after((2, 1), (3, 2), (4, 3)) == {key: [5, 1, 2, 3]}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "results/team/lamp")


def open_run(run):
    return RunCatalog([run.parents[1]], Client).open("team/lamp")


@pytest.mark.parametrize("content", [b"", b"\xff\x00" * 9, b"[]\n[]\n", b"{}", b"a\nb,c,d,e,f\n"])
@pytest.mark.parametrize(
    "name", ["stats.csv", "result.json", "run_logs/stats.json", "run_logs/address"]
)
def test_a_damaged_file_gives_a_state_or_a_clear_error(run, name, content):
    (run / name).write_bytes(content)
    source = open_run(run)
    status = source.status()
    assert status.stats or status.problem
    assert not status.is_live
    assert source.curves(), "from the checkpoint, if need be"


def test_a_table_without_curves_is_named_if_no_checkpoint_has_them(run):
    (run / "stats.csv").write_text("a\nb,c,d,e,f\n")
    shutil.rmtree(run / "Lamp")
    with pytest.raises(CorralError, match="is damaged"):
        open_run(run).curves()


def with_thousands(text):
    return re.sub(r"(?m)^Lamp,(\d)(\d{3}),", r'Lamp,"\1,\2",', text)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("\n", ",note\n"),
        lambda text: "\ufeffMy run\n\n" + text.replace("\n", "\r\n").rstrip(),
        lambda text: text + "Lamp,1500,1.0,Policy/Entropy,#VALUE!\n",
        lambda text: text + "Total,3000,2.0,,9\n",
        str.rstrip,
        with_thousands,
    ],
)
def test_the_table_of_an_earlier_release_reads_the_same_as_a_spreadsheet_saves_it(run, save):
    def points():
        return {key: np.array(curve).tolist() for key, curve in open_run(run).curves().items()}

    before = points()
    path = run / "stats.csv"
    edited = save(path.read_text()).encode()
    assert edited != path.read_bytes()
    path.write_bytes(edited)
    assert points() == before != {}


def test_a_run_that_died_before_its_first_save_is_not_called_unreadable(run):
    (run / "run_logs/stats.json").unlink()
    (run / "result.json").unlink()
    shutil.rmtree(run / "Lamp")
    (run / "run_logs/address").write_text("127.0.0.1:1")
    assert open_run(run).status().state == "killed"


def test_a_killed_run_shows_its_last_summaries_even_of_a_behavior_without_episodes(run):
    stats = json.loads((run / "run_logs/stats.json").read_text())
    stats["behaviors"]["Lamp"]["max_steps"] = 10**6
    (run / "run_logs/stats.json").write_text(json.dumps(stats))
    (run / "result.json").write_text('{"stopped_by": null}')
    with (run / "stats.csv").open("a", newline="") as file:
        file.write("Lamp,9000,9.0,Environment/Cumulative Reward,0.5\n")
        file.write("Idle,700,9.0,Policy/Entropy,1\n")
    status = open_run(run).full_status()
    lamp, idle = (status.stats.behaviors[name] for name in ("Lamp", "Idle"))
    assert (status.state, lamp.step, lamp.score.mean) == ("killed", 9000, 0.5)
    assert (idle.step, idle.score) == (700, None)


@pytest.mark.slow
def test_a_run_that_failed_to_start_gives_its_error(commands):
    build = make_build(commands.folder, [sys.executable, "-m", "no_such_player"])
    assert commands.start("train", "--env", build, "--num-workers", 0).finish() == 1
    (source,) = RunCatalog([commands.folder / "results"], Client).scan()
    assert source.status().state == "failed"
    assert source.status().problem.startswith("Player 0 exited with code 1")


def test_rows_that_a_spreadsheet_has_sorted_give_the_same_curve(tmp_path):
    path = tmp_path / "stats.csv"
    path.write_text(
        "behavior,step,elapsed_s,tag,value\r\nA,2,2,R,0\r\nA,3,3,R,1\r\nA,1,1,R,2\r\n", "utf-8-sig"
    )
    curves = Curves()
    curves.read_new_rows(path)
    assert curves.by_key["A", "R"].values.tolist() == [2, 0, 1]


def test_neither_a_stray_file_nor_another_run_hides_a_run(run):
    results = run.parents[1]
    (results / "stats.csv").touch()
    (run / "seed2/run_logs").mkdir(parents=True)
    names = [source.name for source in RunCatalog([results], Client).scan()]
    assert names == ["team/lamp", "team/lamp/seed2"]


def test_a_value_that_was_set_by_hand_is_a_setting_that_differs(run):
    stored = ComparedRun.stored(open_run(run).whole_folder())
    changed = stored._replace(stats=replace(stored.stats, parameters={"gravity": 2.5}))
    assert differing_settings([stored, changed]) == {"gravity (set by hand)": ["-", "2.5"]}


@posix_only("links without privileges")
def test_a_link_in_a_loop_or_out_of_the_run_gives_a_clear_error(run, tmp_path):
    (run / "stats.csv").unlink()
    (run / "stats.csv").symlink_to("stats.csv")
    with pytest.raises(CorralError, match="Cannot read"):
        open_run(run).curves()
    (run / "configuration.yaml").rename(tmp_path / "outside.yaml")
    (run / "configuration.yaml").symlink_to(tmp_path / "outside.yaml")
    with pytest.raises(CorralError, match="leads out"):
        open_run(run).whole_folder()


@posix_only("links without privileges")
def test_no_link_is_followed_out_of_a_run(run, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("private")
    for name in ("Lamp.onnx", "run_logs/Player-0.log"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(secret)
    with pytest.raises(CorralError, match="leads out of the run's folder"):
        open_run(run).model("Lamp", best=False)
    assert open_run(run).stored_log(0) == ""
