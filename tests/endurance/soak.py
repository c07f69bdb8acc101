"""`make soak`: memory over a million short episodes, each under a new agent id."""

import sys

import psutil

from tests.support.processes import make_build

CONFIG = """
default_settings:
  max_steps: 1e9
  summary_freq: 20000
  checkpoint_interval: 100000
  hyperparameters: {batch_size: 512, buffer_size: 4096, num_epoch: 1}
  network_settings: {hidden_units: 32, memory: {sequence_length: 2, memory_size: 16}}
"""
WARM_UP = 200_000
EPISODES = 1_000_000
MOST_GROWTH_MB = 8  # Ten bytes kept for each episode would be more.


def test_memory_is_flat(commands, tmp_path):
    (tmp_path / "soak.yaml").write_text(CONFIG)
    player = [sys.executable, "-m", "tests.support.counted_player", "--counts", tmp_path]
    build = make_build(tmp_path, [*player, "--mayflies"])
    learner = commands.start("learner", "soak.yaml", "--seed", 1)
    worker = commands.start("worker", "--learner", learner.address("ppo"), "--env", build)
    processes = [psutil.Process(each.process.pid) for each in (learner, worker)]
    samples = []
    with learner.client("ppo") as client:
        for episodes in range(WARM_UP, WARM_UP + EPISODES + 1, EPISODES // 10):
            learner.wait_for(
                lambda episodes=episodes: any(
                    each.episodes >= episodes for each in client.stats().behaviors.values()
                )
            )
            samples.append([process.memory_info().rss / 1e6 for process in processes])
            print(
                "{:>9,} episodes: learner {:.1f} MB, worker {:.1f} MB".format(
                    episodes, *samples[-1]
                )
            )
    for sizes in zip(*samples, strict=True):
        assert max(sizes[-3:]) - max(sizes[:3]) < MOST_GROWTH_MB
