"""Small specs, settings and fragments."""

import numpy as np

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.optimizers.rollout_buffer import RolloutBuffer

DECISION, TERMINATED, TRUNCATED, CUT = RowKind
ACTION_SPECS = {
    "continuous": ActionSpec(3),
    "discrete": ActionSpec(0, (4,)),
    "branches": ActionSpec(0, (3, 1, 2)),
    "hybrid": ActionSpec(2, (3, 2)),
}


def make_spec(actions=ACTION_SPECS["hybrid"], sensors=(1,), name="Agent"):
    return BehaviorSpec(name, tuple(ObservationSpec(f"s{n}", (n,)) for n in sensors), actions)


SPEC = make_spec()


def make_settings(**sections):
    return BehaviorSettings.model_validate({"network_settings": {"hidden_units": 16}} | sections)


def make_fragment(kinds, spec=SPEC, **given):
    """Rows of the given kinds. Other columns are zeros, with every choice allowed."""
    layout = Fragment.layout(spec)
    columns = {name: np.zeros((len(kinds), *c.shape), c.dtype) for name, c in layout.items()}
    for name, values in {"kind": kinds, "action_mask": True, **given}.items():
        column, values = columns[name], np.asarray(values)
        column[:] = values[:, None] if values.ndim == 1 and column.ndim == 2 else values
    return Fragment.from_columns(columns)


def make_trajectories(fragment, time_horizon=1000):
    buffer = RolloutBuffer(1, time_horizon)
    buffer.take(0, fragment)
    return buffer.draw()


def random_trajectories(spec=SPEC, steps=40):
    rng, rows = np.random.default_rng(0), steps + 1
    observations = {
        f"obs_{i}": rng.normal(3, 2, (rows, *s.shape)) for i, s in enumerate(spec.observations)
    }
    fragment = make_fragment(
        [DECISION] * steps + [TERMINATED],
        spec,
        continuous=rng.normal(size=(rows, spec.actions.continuous_size)),
        reward=rng.normal(size=rows),
        log_probs=-1.0,
        **observations,
    )
    return make_trajectories(fragment)
