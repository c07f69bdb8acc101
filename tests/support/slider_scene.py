"""An easy task with switches for what real scenes get wrong or later change. It needs no torch."""

import argparse
from dataclasses import replace

import numpy as np

from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes import unity_client
from workers.scenes.scene import Scene
from workers.scenes.simulation import Simulation

EYE = ObservationSpec("VectorSensor_size2", (2,))


class Slider(Scene):
    """Slide to a mark within 20 steps. Random play earns about -0.3, and good play 0.9."""

    spec = BehaviorSpec("Slider", (EYE,), ActionSpec(1))
    agents_per_area = 16
    max_episode_steps = 20
    target = 0.7
    speed = 0.25
    reward_scale = 1.0
    scale = 1.0
    offset = 0.0
    can_end = True

    def allocate(self):
        self.state = np.zeros((self.agents, 2))

    def restart(self, agents):
        self.state[agents] = self.rng.uniform(-1, 1, (len(agents), 2))

    def observe(self):
        seen = self.state * self.scale + self.offset
        return tuple(self.read(sensor, seen) for sensor in self.spec.observations)

    def read(self, sensor, seen):
        """The sensor Blank is constant. Other sensors, and a vector's extra values, are noise."""
        readings = self.rng.random((self.agents, *sensor.shape))
        if sensor.name == "Blank":
            readings[:] = 0
        if sensor.name.startswith("VectorSensor"):
            readings[:, :2] = seen
        return readings * 255 if sensor.is_8_bit else readings

    def advance(self, actions):
        push = actions.discrete[:, 0] - 1 if actions.discrete.size else actions.continuous[:, 0]
        self.state[:, 0] = np.clip(self.state[:, 0] + self.speed * push, -1.5, 1.5)
        distance = np.abs(self.state[:, 0] - self.state[:, 1])
        arrived = distance < 0.13
        return (arrived - 0.05 * distance) * self.reward_scale, arrived & self.can_end


if __name__ == "__main__":  # a stand-in for a build or the Editor
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("--agents", type=int, default=Slider.agents_per_area)
    parser.add_argument("--size", type=int, default=2, help="of its vector sensor")
    parser.add_argument("--frame-rate", type=int, default=-1)
    parser.add_argument("--blind", action="store_true", help="with noise for its only sensor")
    parser.add_argument("--offset", type=float, default=0.0, help="of its observations")
    parser.add_argument("--scale", type=float, default=1.0, help="of its observations")
    options = parser.parse_known_args()[0]
    Slider.offset = options.offset
    Slider.scale = options.scale
    sensor = ObservationSpec(f"VectorSensor_size{options.size}", (options.size,))
    if options.blind:
        sensor = ObservationSpec("Noise", (1,))
    Slider.spec = replace(Slider.spec, observations=(sensor,))
    Slider.agents_per_area = options.agents
    unity_client.play(
        lambda seed, areas: Simulation(Slider, seed, areas, options.frame_rate),
        options.mlagents_port,
    )
