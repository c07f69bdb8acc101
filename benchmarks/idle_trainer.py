"""A trainer that does nothing, to show how fast the players can go over Python's gRPC at all."""

import argparse
import signal
import subprocess
import threading

import grpc
import numpy as np

from trainer_service.config.run import RunSettings
from trainer_service.core.simulation import Actions, Reply
from trainer_service.messages.generated.exchange_pb2 import Message
from trainer_service.messages.unity import UnityCodec, closing_message
from trainer_service.transport.address import LOOPBACK, Address
from trainer_service.transport.endpoints import UNITY_EXCHANGE, bind, new_server


class _Idler:
    """Answers a player whose agents all decide at every tick, always with the same zeros."""

    def __init__(self, is_over: threading.Event) -> None:
        self._is_over, self._codec = is_over, UnityCodec()
        self._answer: Message | None = None

    def __call__(self, request: Message, _context: grpc.ServicerContext) -> Message:
        if self._is_over.is_set():
            return closing_message()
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
    is_over, running = threading.Event(), []
    signal.signal(signal.SIGINT, lambda *_: is_over.set())
    for _ in range(options.num_envs):
        server = new_server(threads=1, keepalive=False)
        _, service, method = UNITY_EXCHANGE.split("/")
        handler = grpc.unary_unary_rpc_method_handler(
            _Idler(is_over), Message.FromString, Message.SerializeToString
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {method: handler})]
        )
        port = bind(server, Address(LOOPBACK, 0)).port
        server.start()
        command = [options.env, "--mlagents-port", str(port), *options.env_args]
        running.append((server, subprocess.Popen(command, start_new_session=True)))
    for server, player in running:
        player.wait()
        server.stop(0)


if __name__ == "__main__":
    _main()
