"""Each reader decodes valid input exactly, and raises only corral's errors for any other input.

Every test includes valid input, so that a reader which refuses everything fails.
"""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import yaml
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.data import ACTION_SPECS, EVERY_SENSOR, make_spec, random_trajectories
from tests.support.demos import record, write_demo
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import FORMAT_VERSION, RunSettings
from trainer_service.core import protocol as c
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.simulation import Reply, Tick
from trainer_service.core.specs import ActionSpec
from trainer_service.demos.loading import load_demonstrations
from trainer_service.messages import side_channels
from trainer_service.messages.generated import exchange_pb2, learner_pb2
from trainer_service.messages.unity import UnityCodec
from trainer_service.messages.worker_messages import RequestDecoder, encode_request
from workers.scenes import unity_client
from workers.scenes.catalog import SCENES, find_config
from workers.scenes.simulation import Simulation

FLOATS = st.floats(-(2.0**40), 2.0**40, width=32)
ASCII = st.text(st.characters(codec="ascii"))


@st.composite
def damaged(draw, original):
    """The same bytes with a few overwritten, inserted or taken out, or with the end cut off."""
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=5))
        data[start : start + draw(st.sampled_from([len(new)] * 4 + [0, 1, len(data)]))] = new
    return bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


@st.composite
def reports(draw):
    actions = draw(st.sampled_from(list(ACTION_SPECS.values())))
    spec = make_spec(actions, draw(st.lists(st.sampled_from([0, *EVERY_SENSOR]), max_size=3)))
    rows = draw(st.integers(0, 4))
    columns = {}
    maxima = {"kind": 4, "discrete": min(actions.branch_sizes, default=1) - 1}
    for name, (dtype, shape) in Fragment.layout(spec, draw(st.integers(0, 2))).items():
        elements = FLOATS if "f" in dtype else None
        if name in maxima:
            elements = st.integers(0, maxima[name])
        columns[name] = draw(arrays(dtype, (rows, *shape), elements=elements))
    fragment = Fragment.from_columns(columns)
    return c.Report((spec,), (c.Delivery(spec.name, fragment.decisions, fragment),))


@given(reports())
def test_a_fragment_of_any_layout_survives_the_wire(report):
    decoded = RequestDecoder().report(encode_request(report))
    assert decoded.behaviors == report.behaviors
    sent, received = (each.deliveries[0].fragment.columns() for each in (report, decoded))
    np.testing.assert_equal(received, sent)


ROWS = random_trajectories(steps=2).rows


@given(FLOATS, st.data())
def test_a_report_is_read_intact_and_once_damaged_is_refused_or_fit_to_train_on(value, data):
    def decode(content):
        return RequestDecoder().report(learner_pb2.RolloutRequest.FromString(content))

    spec = make_spec()
    rows = replace(ROWS, reward=np.full(len(ROWS), value, "<f4"))
    delivery = c.Delivery(spec.name, 2, rows, (c.Episode(value, 2, 0),))
    report = c.Report((spec,), (delivery,), (c.PlayerStat("a", value),), pulse=c.Pulse())
    valid = encode_request(report).SerializeToString(deterministic=True)

    decoded = decode(valid)
    (received,) = decoded.deliveries
    np.testing.assert_equal(received.fragment.columns(), rows.columns())
    assert replace(received, fragment=None) == replace(delivery, fragment=None)
    assert replace(decoded, deliveries=()) == replace(report, deliveries=())

    content = data.draw(damaged(valid))
    with suppress(DecodeError, ProtocolError):  # gRPC itself handles a DecodeError.
        for delivery in decode(content).deliveries:
            if (fragment := delivery.fragment) is not None:
                assert {len(column) for column in fragment.columns().values()} == {len(fragment)}
                assert all(np.isfinite(column).all() for column in fragment.columns().values())


FIRST_TICKS = {
    scene: Simulation(SCENES[scene], seed=0).step(Reply(reset=True))
    for scene in ("ferry", "orchard")
}


@given(st.sampled_from(list(FIRST_TICKS)), FLOATS, st.data())
def test_a_unity_message_is_read_intact_and_once_damaged_is_refused_or_has_its_sensors_shapes(
    scene, reward, data
):
    def decode(content):
        return UnityCodec().decode(exchange_pb2.Message.FromString(content)).decisions

    sent = {}
    for brain, entries in FIRST_TICKS[scene].decisions.items():
        first_two = entries.select(np.arange(len(entries)) < 2)
        sent[brain] = replace(first_two, reward=np.full(len(first_two), reward, "<f4"))
    output = unity_client.encode_tick(Tick(decisions=sent), {})
    valid = exchange_pb2.Message(output=output).SerializeToString(deterministic=True)

    received = decode(valid)
    assert sent
    np.testing.assert_equal(
        *({brain: vars(entries) for brain, entries in side.items()} for side in (received, sent))
    )

    content = data.draw(damaged(valid))
    with suppress(DecodeError, CorralError):
        for entries in decode(content).values():
            shapes = [(len(entries), *sensor.shape) for sensor in entries.spec.observations]
            assert [readings.shape for readings in entries.observations] == shapes


STATS = st.lists(st.builds(c.PlayerStat, ASCII, FLOATS, st.sampled_from(c.Aggregation)))
SEEDS = st.integers(0, 2**31 - 1)
SAMPLERS = st.builds(c.Sampler, st.just("constant"), st.tuples(FLOATS), st.just(0)) | st.builds(
    c.Sampler,
    st.sampled_from(["uniform", "gaussian", "multirangeuniform"]),
    st.tuples(FLOATS, FLOATS),
    SEEDS,
)


@given(STATS, st.dictionaries(ASCII, SAMPLERS))
def test_side_channels_survive_being_framed_together(stats, parameters):
    engine = side_channels.encode_engine(RunSettings().engine)
    data = side_channels.encode_parameters(parameters) + engine + side_channels.encode_stats(stats)
    assert side_channels.decode_stats(data) == stats
    assert side_channels.decode_parameters(data) == parameters


@given(FLOATS, st.data())
def test_side_channels_are_read_intact_and_any_other_bytes_are_refused_or_read(value, data):
    stats = [c.PlayerStat("a", value)] * 2
    parameters = {"b": c.Sampler("uniform", (0, value))}
    valid = side_channels.encode_stats(stats) + side_channels.encode_parameters(parameters)
    assert side_channels.decode_stats(valid) == stats
    assert side_channels.decode_parameters(valid) == parameters

    content = data.draw(st.binary() | damaged(valid))
    with suppress(ProtocolError):
        assert all(s.aggregation in c.Aggregation for s in side_channels.decode_stats(content))
    with suppress(ProtocolError):
        assert all(sampler.kind for sampler in side_channels.decode_parameters(content).values())


DEMO_ROWS = st.tuples(FLOATS, st.floats(-1, 1, width=32), st.integers(0, 3), FLOATS)


@given(st.lists(DEMO_ROWS, min_size=4, max_size=4), st.data())
def test_a_demo_is_read_intact_and_any_other_file_is_refused_or_fit_to_train_on(folder, rows, data):
    actions = ActionSpec(1, (4,))
    records = [
        record(observation, [continuous], [discrete], done=n == 2, reward=reward)
        for n, (observation, continuous, discrete, reward) in enumerate(rows)
    ]
    path = write_demo(folder / "any.demo", records, actions)

    # Two steps precede the episode's end. A step's action and reward are in the next record.
    found = load_demonstrations(make_spec(actions), path)
    steps = zip(
        found.rows.observations[0][found.decision, 0],
        found.rows.continuous[found.decision, 0],
        found.rows.discrete[found.decision, 0],
        found.rows.reward[found.outcome],
        strict=True,
    )
    assert list(steps) == [(rows[n][0], *rows[n + 1][1:]) for n in range(2)]

    path.write_bytes(data.draw(st.binary() | damaged(path.read_bytes())))
    with suppress(CorralError):
        found = load_demonstrations(make_spec(actions), path)
        assert len(found) > 0
        assert np.isfinite(found.rows.observations[0]).all()
        assert set(found.rows.discrete[found.decision, 0]) <= {0, 1, 2, 3}


CONFIG = load_configuration(find_config("ferry")).settings.to_yaml()
DOCUMENT = yaml.safe_load(CONFIG)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers() | st.none(), inner),
    max_leaves=4,
)


def places(node):
    """Yield each container with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def miswritten(draw):
    """A complete configuration with arbitrary values in one or two places."""
    document = deepcopy(DOCUMENT)
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(document))
        container, key = found[draw(st.integers(0, len(found) - 1))]
        container[key] = draw(VALUES)
    return yaml.safe_dump(document, sort_keys=False).encode()


@st.composite
def valid_documents(draw):
    """A complete configuration with valid values in several places."""
    document = deepcopy(DOCUMENT)
    (behavior,) = document["behaviors"].values()
    behavior["max_steps"] = draw(st.integers(0, 2**62))
    behavior["hyperparameters"]["learning_rate"] = draw(st.floats(0, 1))
    behavior["network_settings"]["normalize"] = draw(st.booleans())
    document["env_settings"]["env_args"] = draw(st.lists(st.text(), max_size=2))
    return document


def test_a_valid_configuration_is_read_exactly_and_any_other_is_refused_or_can_be_written_back(
    folder,
):
    path = folder / "any.yaml"

    def load(content):
        path.write_bytes(content)
        return load_configuration(path).settings

    @settings(max_examples=20)
    @given(valid_documents())
    def check_valid(document):
        loaded = load(yaml.safe_dump(document, sort_keys=False).encode())
        assert {"format_version": FORMAT_VERSION} | loaded.model_dump(mode="json") == document

    @given(st.binary() | damaged(CONFIG.encode()) | miswritten() | miswritten())
    def check_any(content):
        try:
            loaded = load(content)
        except CorralError:
            return
        assert load(loaded.to_yaml().encode()).behaviors == loaded.behaviors

    check_valid()
    check_any()
