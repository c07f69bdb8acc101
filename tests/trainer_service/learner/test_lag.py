import numpy as np

from tests.support.data import DECISION, make_fragment, make_settings, make_trajectories
from trainer_service.learner.ingest.pacing import LagMeter


def test_a_large_lag_is_reported_once_with_the_buffer_size_that_cures_it(caplog):
    agents = np.tile(np.arange(50), 65)
    fragment = make_fragment([DECISION] * len(agents), agent=agents, policy_version=agents % 2)
    meter, trajectories = (
        LagMeter("A", make_settings(hyperparameters={"buffer_size": 100, "batch_size": 10})),
        make_trajectories(fragment),
    )
    assert meter.measure(trajectories, version=4) == 3.5
    assert not caplog.records
    assert [meter.measure(trajectories, version=5) for _ in range(2)] == [4.5, 4.5]
    (warning,) = caplog.messages
    assert "For its 50 agents, raise buffer_size from 100 to 225" in warning
