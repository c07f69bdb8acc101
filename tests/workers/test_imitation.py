"""Whole runs that learn from recordings."""

import numpy as np
import pytest

from tests.support.demos import record_expert
from tests.support.in_process import reaches, run_settings, shipped_settings, train
from workers.scenes import cliff
from workers.scenes.ferry import Ferry

pytestmark = pytest.mark.long


def climber(entries):
    ledge = entries.observations[0].argmax(axis=1)
    return np.empty((len(entries), 0)), cliff._FIRM_HOLD[ledge, None]


def skipper(entries):
    cargo, position = entries.observations
    choice = (1 + cargo.argmax(axis=1)) * entries.action_mask[:, 1]
    return (-4 * position).clip(-1, 1), choice[:, None]


@pytest.mark.parametrize(
    ("options", "extrinsic"),
    # VAIL's rewards are flatter, so alone they would not pay for ending the episode.
    [({}, False), ({"use_vail": True, "strength": 0.1}, {})],
    ids=["alone", "vail with extrinsic"],
)
def test_gail_climbs_the_cliff(tmp_path, options, extrinsic):
    demo = record_expert(tmp_path / "a.demo", cliff.Cliff, climber, episodes=3)
    gail = {"demo_path": demo, "gamma": 0.5, "use_actions": True, "learning_rate": 0.003}
    gail |= {"network_settings": {"hidden_units": 32}, **options}
    own = {"reward_signals": {"extrinsic": extrinsic, "curiosity": False, "gail": gail}}
    assert reaches(0.9, shipped_settings(tmp_path, "builtin:cliff", own))


def test_cloning_alone_sails_the_ferry_at_the_experts_speed(tmp_path):
    record_expert(tmp_path / "a.demo", Ferry, skipper, episodes=60)
    behavior = {
        # PPO itself hardly moves, and one third of the expert's speed would earn about 0.89.
        "hyperparameters": {"batch_size": 64, "buffer_size": 512, "learning_rate": 1e-8},
        "behavioral_cloning": {"demo_path": tmp_path, "strength": 1e6, "num_epoch": 20},
        "max_steps": 10_000,
    }
    assert reaches(0.93, run_settings(tmp_path, behavior=behavior))


def test_a_recording_of_another_scene_stops_the_run_and_says_why(tmp_path):
    demo = record_expert(tmp_path / "a.demo", cliff.Cliff, climber, episodes=1)
    run = train(run_settings(tmp_path, behavior={"behavioral_cloning": {"demo_path": demo}}))
    assert "Sensor 0 is 'ledge' [15] in the recording and 'cargo' [3] now" in str(
        run.learner.outcome.error
    )
