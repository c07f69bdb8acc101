import math
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment

from tests.support.data import DECISION, TERMINATED, make_fragment
from tests.support.in_process import run_settings, train
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.core.protocol import Aggregation, Episode, PlayerStat
from trainer_service.core.scoring.cohorts import Cohort, Source
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.csv_writer import CsvWriter
from trainer_service.stats.episode_rewards import EpisodeRewards
from trainer_service.stats.history import History
from trainer_service.stats.tensorboard import TensorBoardWriter
from trainer_service.stats.time_use import RateMeter
from trainer_service.stats.tracker import StatsTracker


def test_a_summary_aggregates_as_unity_asks_and_then_starts_afresh():
    tracker = StatsTracker("A", 0, 100, lambda: 5.0)
    tracker.add_episodes([Episode(1, 10, 0), Episode(4, 20, 0)], summarized=True)
    tracker.add_stats(PlayerStat(a.name, v, a) for a in Aggregation for v in (1, 3, math.nan))
    due = [tracker.summarize_if_due(step, {}) for step in (99, 230, 299, 300)]
    expected = {"AVERAGE": 2, "MOST_RECENT": 3, "SUM": 4, "HISTOGRAM": 2}
    expected |= {"Environment/Cumulative Reward": 2.5, "Environment/Episode Length": 15}
    assert [summary for summary, _ in filter(None, due)] == [
        Summary("A", 200, 5, expected),
        Summary("A", 300, 5, {}),
    ]


def test_the_mean_reward_is_of_the_last_hundred_episodes():
    tracker = StatsTracker("A", 0, 100, lambda: 0.0)
    assert tracker.recent().mean_reward is None
    episodes = [Episode(n, 1, 0) for n in range(150)]
    tracker.add_episodes(episodes, summarized=False)
    assert tracker.recent().mean_reward is None, "until their cohort is whole"
    tracker.add_cohort(Cohort(Source(0, 0), episodes, 0, 0), agents=16)
    assert tracker.recent()[:3] == (150, 99.5, 1)


def test_a_cursor_gets_each_kept_summary_once():
    history = History(capacity=3)
    for step in range(5):
        history.add(Summary("A", step, 0, {}))
    steps = {c: [summary.step for summary in history.since(c)[0]] for c in (None, 0, 3, 5, 99)}
    assert steps == {None: [], 0: [2, 3, 4], 3: [3, 4], 5: [], 99: []}
    assert history.since(None)[1] == 5


def test_the_rate_forgets_the_distant_past():
    rate = RateMeter()
    for second in range(100):
        rate.observe(7000 + 10 * second + 90 * min(second, 50), second)
    assert rate.per_second(99) == 10
    assert rate.per_second(200) == 0


def test_the_rate_of_a_resumed_run_leaves_out_its_earlier_steps():
    tracker = StatsTracker("A", 1_000_000, 10**9, iter([0.0, 1.0, 2.0]).__next__)
    tracker.recent()
    tracker.summarize_if_due(1_000_100, {})
    assert tracker.recent().steps_per_s == 50


def test_an_episodes_reward_is_summed_across_updates():
    buffer = RolloutBuffer(1, time_horizon=2)
    sums = EpisodeRewards()
    found = []
    for kinds in ([DECISION] * 3, [DECISION, TERMINATED]):
        buffer.add(0, make_fragment(kinds))
        found.append(sums.add(buffer.pop_trajectories(), {"extrinsic": np.float32([1, 2])}))
    assert found == [[], [PlayerStat("Policy/Extrinsic Reward", 6)]]


def test_the_trainers_own_stats_stay_however_many_the_scene_has(caplog):
    tracker = StatsTracker("A", 0, 100, lambda: 0.0)
    tracker.add_scene_stats(PlayerStat(f"Level/{n}", 1) for n in range(1200))
    tracker.add_episodes([Episode(1, 10, 0)], summarized=True)
    tracker.add_stats([PlayerStat("Losses/Value Loss", 1)])
    summary, _ = tracker.summarize_if_due(100, {})
    assert {"Environment/Cumulative Reward", "Losses/Value Loss", "Level/999"} < {*summary.scalars}
    assert "At least 200 are left out, such as 'Level/1000'" in caplog.text


@pytest.mark.parametrize(
    "values", [[1, 1 + 1e-15, 1], [1e15] * 3, [0], [-3e38, 3e38], [5e-324, 0], list(range(99))]
)
def test_any_values_make_a_histogram(tmp_path, values):
    TensorBoardWriter(lambda _name: tmp_path).write(Summary("A", 1, 0, {}), {"Score": values})
    found = EventAccumulator(str(tmp_path)).Reload().Histograms("Score_hist")[0].histogram_value
    assert (found.min, found.max, sum(found.bucket)) == (min(values), max(values), len(values))


@pytest.mark.parametrize("writer", [TensorBoardWriter, CsvWriter])
def test_a_fault_in_a_writer_ends_no_run(tmp_path, monkeypatch, caplog, writer):
    monkeypatch.setattr(writer, "write", lambda *_: 1 / 0)
    run = train(run_settings(tmp_path))
    assert (run.learner.outcome.error, run.behavior("Ferry").step >= 3000) == (None, True)
    assert f"{writer.__name__!r} failed: ZeroDivisionError" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="this needs /dev/full")
def test_the_table_catches_up_once_a_full_disk_has_room(tmp_path):
    (path := tmp_path / "stats.csv").write_text(
        "behavior,step,elapsed_s,tag,value\nA,100,1.000,Kept,1\nA,900,2.000,Lost,1\n"
    )
    (obstacle := tmp_path / ".stats.csv.partial").symlink_to("/dev/full")
    table = CsvWriter(tmp_path / "curves.log", path)
    table.begin("A", 100, "")
    obstacle.symlink_to("/dev/full")
    table.write(Summary("A", 200, 3, {"Late": 1}), {})
    assert "Lost" in path.read_text()
    table.close()
    assert [line.split(",")[3] for line in path.read_text().split()] == ["tag", "Kept", "Late"]


def test_tensorboards_python_loader_drops_a_killed_runs_later_points_at_the_first_resume(tmp_path):
    for start, steps in ((0, (100, 200, 300)), (100, (200,))):
        writer = TensorBoardWriter(lambda _behavior: tmp_path)
        writer.begin("A", start, "")
        for step in steps:
            writer.write(Summary("A", step, 0, {"Reward": start}), {})
    loader = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in loader.Tensors("Reward")] == [100, 200]


def test_the_hparams_tab_has_the_columns_of_every_run(tmp_path):
    for name, setting in (("ppo", "epsilon"), ("sac", "tau")):
        writer = TensorBoardWriter(lambda behavior: tmp_path / behavior)
        writer.begin(name, 0, f"hyperparameters: {{{setting}: 0.1}}")
        writer.write(Summary(name, 100, 0, {f"Losses/{name}": 1}), {})
    runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = MultiplexerDataProvider(runs, str(tmp_path))
    plugin = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.GetExperimentRequest()
    table = get_experiment.Handler(RequestContext(), plugin, "", request).run()
    assert {each.name for each in table.hparam_infos} == {"epsilon", "tau"}
    assert {each.name.tag for each in table.metric_infos} == {"Losses/ppo", "Losses/sac"}
