"""Plays a scene with a camera and a continuous action, and echoes Unity's float properties."""

import sys
from functools import partial
from uuid import UUID

import numpy as np

from trainer_service.core.specs import ActionSpec, BehaviorSpec
from trainer_service.messages.side_channels import frame, read_payloads
from workers.scenes import unity_client
from workers.scenes.orchard import Orchard
from workers.scenes.simulation import Simulation

PROPERTIES = UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7").bytes_le


class Idle(Orchard):
    spec = BehaviorSpec("Idle", Orchard.spec.observations, ActionSpec(1))

    def advance(self, actions):
        return np.zeros(self.agents), np.ones(self.agents, bool)


if __name__ == "__main__":
    decode = unity_client.decode_reply
    encode = unity_client.encode_tick
    heard = []

    def listen(step, brains):
        heard[:] = read_payloads(PROPERTIES, step.side_channel)
        return decode(step, brains)

    def repeat(tick, brains):
        output = encode(tick, brains)
        output.step.side_channel += frame(PROPERTIES, heard)
        return output

    unity_client.decode_reply = listen
    unity_client.encode_tick = repeat
    port = int(sys.argv[sys.argv.index("--mlagents-port") + 1])
    unity_client.play(partial(Simulation, Idle), port)
