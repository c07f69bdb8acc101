"""An easy task with switches for what real scenes get wrong or later change."""

import sys
from dataclasses import replace

import numpy as np

from tests.support.in_process import run_settings
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes import unity_client
from workers.scenes.catalog import SCENES
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

EYE = ObservationSpec("VectorSensor_size2", (2,))


class Slider(Scene):
    """Slide to a mark within 20 steps. Random play earns about -0.3, and good play 0.9."""

    spec = BehaviorSpec("Slider", (EYE,), ActionSpec(1))
    agents_per_area, max_episode_steps, target = 16, 20, 0.7
    speed, reward_scale, scale, offset, can_end = 0.25, 1.0, 1.0, 0.0, True

    def allocate(self):
        self.state = np.zeros((self.agents, 2))

    def restart(self, agents):
        self.state[agents] = self.rng.uniform(-1, 1, (len(agents), 2))

    def observe(self):
        seen = self.state * self.scale + self.offset
        return tuple(self.read(sensor, seen) for sensor in self.spec.observations)

    def read(self, sensor, seen):
        """Blank is constant. Other sensors, and the extra values of a vector, are noise."""
        readings = self.rng.random((self.agents, *sensor.shape)) * (sensor.name != "Blank")
        if sensor.name.startswith("VectorSensor"):
            readings[:, :2] = seen
        return readings * 255 if sensor.is_8_bit else readings

    def advance(self, actions):
        push = actions.discrete[:, 0] - 1 if actions.discrete.size else actions.continuous[:, 0]
        self.state[:, 0] = np.clip(self.state[:, 0] + self.speed * push, -1.5, 1.5)
        distance = np.abs(self.state[:, 0] - self.state[:, 1])
        arrived = distance < 0.13
        return (arrived - 0.05 * distance) * self.reward_scale, arrived & self.can_end


def slider_settings(
    monkeypatch, tmp_path, behavior=None, options=None, sensors=(EYE,), actions=None, **changes
):
    """Register a variant as a built-in scene, which only workers in this process can find."""
    spec = replace(Slider.spec, observations=sensors, actions=actions or Slider.spec.actions)
    monkeypatch.setitem(SCENES, "slider", type("Slider", (Slider,), {"spec": spec, **changes}))
    usual = {
        "hyperparameters": {"batch_size": 256, "buffer_size": 1024, "learning_rate": 0.003},
        "network_settings": {"hidden_units": 32, "vis_encode_type": "fully_connected"},
        "summary_freq": 5000,
    }
    env = {"env_path": "builtin:slider"}
    return run_settings(tmp_path, env, usual | (behavior or {}), options)


if __name__ == "__main__":  # a stand-in for the Editor: PORT VECTOR_SIZE
    port, size = map(int, sys.argv[1:])
    sensor = ObservationSpec(f"VectorSensor_size{size}", (size,))
    Slider.spec = replace(Slider.spec, observations=(sensor,))
    unity_client.play(lambda seed, _areas: Simulation(Slider, seed, target_frame_rate=80), port)
