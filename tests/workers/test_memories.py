import numpy as np
import torch

from tests.support.data import MEMORY
from tests.support.in_process import run_settings, train
from tests.support.processes import TEST_PLAYER, make_build
from trainer_service.core.fragment import FragmentBuilder, RowKind
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.policy.policy import Policy
from trainer_service.runs.checkpoint import read_newest

RESET = {"behavior": "Early", "measure": "progress", "threshold": 0.5, "require_reset": True}
LESSONS = [{"name": "a", "value": 0, "completion_criteria": RESET}, {"name": "b", "value": 1}]


def test_an_agents_memory_follows_it_through_new_weights_until_its_episode_ends(
    tmp_path, monkeypatch
):
    fragments = []
    weights = []
    deliver = ExperienceQueue.deliver
    dump_weights = Policy.dump_weights

    def spy_on_delivery(queue, connection, delivery):
        fragments.append(delivery.fragment)
        deliver(queue, connection, delivery)

    def spy_on_weights(policy):
        dumped = dump_weights(policy)
        if dumped not in weights:
            weights.append(dumped)
        return dumped

    monkeypatch.setattr(ExperienceQueue, "deliver", spy_on_delivery)
    monkeypatch.setattr(Policy, "dump_weights", spy_on_weights)
    # Both players use the same ids, and a lesson resets them halfway.
    settings = run_settings(
        tmp_path,
        env={"env_path": str(make_build(tmp_path, TEST_PLAYER)), "num_envs": 2},
        behavior={"network_settings": {"hidden_units": 8, "normalize": True, "memory": MEMORY}},
        environment_parameters={"level": {"curriculum": LESSONS}},
    )
    run = train(settings, workers=((0, 1),))
    assert run.learner.outcome.error is None

    table = FragmentBuilder()
    for fragment in filter(None, fragments):
        table.append(fragment)
    rows = table.build()
    assert RowKind.CUT in rows.kind
    spec = read_newest(run.folder.behavior("Early")).metadata.spec
    policy = Policy(spec, settings.default_settings.policy)
    following = np.zeros_like(rows.memory)
    for version in np.unique(rows.policy_version):
        policy.load_weights(weights[version])
        at = np.flatnonzero(rows.policy_version == version)
        own = rows.select(at)
        inputs = (
            [*map(torch.from_numpy, own.observations)],
            torch.ones(()),
            torch.from_numpy(own.memory),
        )
        following[at] = policy(*inputs)[1].detach()
    assert version >= 3

    expected = {}
    for row, agent in enumerate(zip(rows.player, rows.agent, strict=True)):
        remembered = expected.pop(agent, 0.0)
        if rows.kind[row] == RowKind.DECISION:
            np.testing.assert_allclose(rows.memory[row], remembered, atol=1e-4)
            expected[agent] = following[row]
