"""A trainer that does nothing, to show how fast the players can go on corral's listener."""

import argparse
import signal
import subprocess
import threading

import numpy as np

from trainer_service.config.run import RunSettings
from trainer_service.core.simulation import Actions, Reply
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import UnityCodec
from workers.envs.selector import WakeableSelector
from workers.envs.unity.listener import Listener


class _Idler:
    """Answers a player whose agents all decide at every tick, always with the same zeros."""

    def __init__(self) -> None:
        self._codec = UnityCodec()
        self._answer: Message | None = None

    def __call__(self, request: Message) -> Message:
        if self._answer is not None:
            return self._answer
        if request.output.introduction.communication_version:
            return self._codec.answer_handshake(request, 0, RunSettings().engine)
        if not request.HasField("output"):
            return self._codec.encode(Reply(reset=True))
        zeros = {
            brain: Actions(
                np.zeros((len(entries), entries.spec.actions.continuous_size), np.float32),
                np.zeros((len(entries), entries.spec.actions.branches), np.int32),
            )
            for brain, entries in self._codec.decode(request).decisions.items()
        }
        self._answer = self._codec.encode(Reply(zeros))
        return self._answer


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--env", required=True)
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--env-args", nargs=argparse.REMAINDER, default=[])
    options = parser.parse_known_args()[0]
    is_over = threading.Event()
    selector = WakeableSelector()
    signal.signal(signal.SIGINT, lambda *_: is_over.set())
    idlers = {Listener(0, selector, lambda _call: None): _Idler() for _ in range(options.num_envs)}
    commands = (
        [options.env, "--mlagents-port", str(each.port), *options.env_args] for each in idlers
    )
    players = [subprocess.Popen(command, start_new_session=True) for command in commands]
    while not is_over.is_set():
        selector.wait(0.1)
        for listener, idler in idlers.items():
            if call := listener.pending_call():
                listener.answer(idler(call.request))
    for listener in idlers:
        listener.request_stop()
    while any(player.poll() is None for player in players):
        selector.wait(0.1)


if __name__ == "__main__":
    _main()
