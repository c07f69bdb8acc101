"""Finding runs, and reading and thinning their curves."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral import Client, CorralError, Summary
from corral.results.catalog import RunCatalog
from corral.results.curves import Curve, Curves
from tests.support.processes import ROOT, posix_only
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
    values, spikes = np.zeros(50_000), np.arange(123, 50_000, 997)
    values[spikes] = np.resize([1, -2, 3], len(spikes))
    assert set(spikes) < set(curve_of(values).thinned(240).steps)


def test_smoothing_averages_a_value_with_those_before_it():
    assert curve_of([0, 2, 4, 10]).smoothed(0.5).values.tolist() == [0, 1, 3, 7]


def test_curves_follow_a_file_that_grows_and_is_rewritten_by_a_resume(tmp_path):
    writer, curves = CsvWriter(path := tmp_path / "stats.csv"), Curves()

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
    status = (source := open_run(run)).status()
    assert status.stats or status.problem
    assert not status.is_live
    if name == "stats.csv" and b"b,c" in content:
        with pytest.raises(CorralError, match="is damaged"):
            source.curves()
    else:
        assert bool(source.curves()) == (name != "stats.csv")


@posix_only("links without privileges")
def test_no_link_is_followed_out_of_a_run(run, tmp_path):
    (secret := tmp_path / "secret").write_text("private")
    for name in ("Lamp.onnx", "run_logs/Player-0.log"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(secret)
    with pytest.raises(CorralError, match="leads out of the run's folder"):
        open_run(run).model("Lamp", best=False)
    assert open_run(run).stored_log(0) == ""
