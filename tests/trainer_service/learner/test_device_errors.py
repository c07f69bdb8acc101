"""A device that runs out of memory or fails, simulated by raising torch's own errors."""

from contextvars import copy_context
from itertools import count

import pytest
import torch

from corral import CorralError
from tests.support.data import (
    CAMERA,
    make_optimizer,
    make_settings,
    make_spec,
    random_trajectories,
    run_update,
)
from tests.support.in_process import run_settings, train
from trainer_service.algorithms.ppo import PPO
from trainer_service.policy.vision import ImageEncoder, images_per_piece
from trainer_service.runs.checkpoint import read_newest

OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def test_images_in_pieces_train_the_same():
    def update(piece_size):
        images_per_piece.set(piece_size)
        spec = make_spec(sensors=[CAMERA])
        signals = {"curiosity": {}, "gail": {"demo_path": "a"}}
        sizes = {"batch_size": 20, "buffer_size": 40, "num_epoch": 1}
        settings = make_settings(hyperparameters=sizes, reward_signals=signals)
        return run_update(make_optimizer(spec, settings), random_trajectories(spec))

    whole, in_pieces = (copy_context().run(update, size) for size in (None, 7))
    torch.testing.assert_close(in_pieces, whole, rtol=1e-3, atol=1e-5)


def test_a_minibatch_of_images_that_does_not_fit_is_trained_in_pieces(
    tmp_path, replace_ppo, caplog
):
    def refuse_many_images(_convolutions, inputs):
        (images,) = inputs
        if images.shape[0] > 100:
            raise OUT_OF_MEMORY

    class SmallDevicePPO(PPO):
        def __init__(self, settings, shop):
            super().__init__(settings, shop)
            for module in self.networks.modules():
                if isinstance(module, ImageEncoder):
                    module.convolutions.register_forward_pre_hook(refuse_many_images)

    replace_ppo(SmallDevicePPO)
    run = train(run_settings(tmp_path, {"env_path": "builtin:orchard"}, {"max_steps": 1500}))
    ledger = run.behavior("Orchard").ledger
    assert run.learner.outcome.error is None
    assert ledger.trained >= 512
    assert 512 <= ledger.discarded["rolled_back"] < 1024
    assert caplog.text.count("ran out of memory") == 1


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OUT_OF_MEMORY, "Lower batch_size (128), buffer_size (512)"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), torch.__version__),
    ],
)
def test_a_device_that_keeps_failing_saves_and_names_the_cure(tmp_path, replace_ppo, error, words):
    calls = count()

    class FailingPPO(PPO):
        def prepare(self, trajectories, progress):
            if next(calls) >= 2:
                raise error
            return super().prepare(trajectories, progress)

    replace_ppo(FailingPPO)
    run = train(run_settings(tmp_path))
    assert isinstance(run.learner.outcome.error, CorralError)
    assert words in str(run.learner.outcome.error)
    assert read_newest(run.folder.behavior("Ferry")).metadata.policy_version == 2
