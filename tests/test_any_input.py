"""Whatever a reader is given, it gives a result or one of our own errors."""

from contextlib import suppress

import numpy as np
import pytest
import yaml
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.data import ACTION_SPECS, EVERY_SENSOR, make_spec, random_trajectories
from tests.support.demos import record, write_demo
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.core import protocol as c
from trainer_service.core.errors import CorralError, ProtocolError
from trainer_service.core.fragment import Fragment
from trainer_service.core.simulation import Reply
from trainer_service.core.specs import ActionSpec
from trainer_service.demos.library import load_demonstrations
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
        start, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=5))
        data[start : start + draw(st.sampled_from([len(new)] * 4 + [0, 1, len(data)]))] = new
    return bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


@st.composite
def reports(draw):
    actions = draw(st.sampled_from(list(ACTION_SPECS.values())))
    spec = make_spec(actions, draw(st.lists(st.sampled_from([0, *EVERY_SENSOR]), max_size=3)))
    rows, columns = draw(st.integers(0, 4)), {}
    most = {"kind": 4, "discrete": min(actions.branch_sizes, default=1) - 1}
    for name, (dtype, shape) in Fragment.layout(spec, draw(st.integers(0, 2))).items():
        elements = st.integers(0, most[name]) if name in most else FLOATS if "f" in dtype else None
        columns[name] = draw(arrays(dtype, (rows, *shape), elements=elements))
    fragment = Fragment.from_columns(columns)
    return c.Report((spec,), (c.Delivery(spec.name, fragment.decisions, fragment),))


@given(reports())
def test_a_fragment_of_any_layout_survives_the_wire(report):
    decoded = RequestDecoder().report(encode_request(report))
    assert decoded.behaviors == report.behaviors
    sent, received = (each.deliveries[0].fragment.columns() for each in (report, decoded))
    np.testing.assert_equal(received, sent)


def small_report():
    spec, rows = make_spec(), random_trajectories(steps=2).rows
    delivery = c.Delivery(spec.name, 2, rows, (c.Episode(1.0, 2, 0),))
    report = c.Report((spec,), (delivery,), (c.PlayerStat("a", 1.0),), pulse=c.Pulse())
    return encode_request(report).SerializeToString(deterministic=True)


@given(damaged(small_report()))
def test_a_damaged_report_is_refused_or_fit_to_train_on(data):
    with suppress(DecodeError, ProtocolError):  # gRPC itself answers the first.
        for delivery in (
            RequestDecoder().report(learner_pb2.RolloutRequest.FromString(data)).deliveries
        ):
            if (fragment := delivery.fragment) is not None:
                assert {len(column) for column in fragment.columns().values()} == {len(fragment)}
                assert all(np.isfinite(column).all() for column in fragment.columns().values())


def unity_message(scene):
    tick = Simulation(SCENES[scene], seed=0).step(Reply(reset=True))
    output = unity_client._encode(tick, {})
    for agents in output.step.agents.values():
        del agents.infos[2:]
    return exchange_pb2.Message(output=output).SerializeToString()


@given(damaged(unity_message("ferry")) | damaged(unity_message("orchard")))
def test_a_damaged_message_from_unity_is_refused_or_has_its_sensors_shapes(data):
    with suppress(DecodeError, CorralError):
        for entries in (
            UnityCodec().decode(exchange_pb2.Message.FromString(data)).decisions.values()
        ):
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


FRAMES = side_channels.encode_stats([c.PlayerStat("a", 1.0)] * 2) + side_channels.encode_parameters(
    {"b": c.Sampler("uniform", (0, 1))}
)


@given(st.binary() | damaged(FRAMES))
def test_any_side_channel_bytes_are_refused_or_read(data):
    with suppress(ProtocolError):
        assert all(stat.aggregation in c.Aggregation for stat in side_channels.decode_stats(data))
    with suppress(ProtocolError):
        assert all(sampler.kind for sampler in side_channels.decode_parameters(data).values())


@given(st.data())
def test_any_demo_is_refused_or_fit_to_train_on(folder, data):
    actions = ActionSpec(1, (4,))
    records = [record(n, [0.5], [n], done=n == 2, reward=1) for n in range(4)]
    path = write_demo(folder / "any.demo", records, actions)
    path.write_bytes(data.draw(st.binary() | damaged(path.read_bytes())))
    with suppress(CorralError):
        found = load_demonstrations(make_spec(actions), path)
        assert len(found) > 0
        assert np.isfinite(found.rows.observations[0]).all()
        assert set(found.rows.discrete[found.decision, 0]) <= {0, 1, 2, 3}


CONFIG = load_configuration(find_config("ferry")).settings.to_yaml()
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
    """A whole configuration with anything at all in one or two places."""
    document = yaml.safe_load(CONFIG)
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(document))
        container, key = found[draw(st.integers(0, len(found) - 1))]
        container[key] = draw(VALUES)
    return yaml.safe_dump(document, sort_keys=False).encode()


@given(st.binary() | damaged(CONFIG.encode()) | miswritten() | miswritten())
def test_any_configuration_is_refused_or_can_be_written_back(folder, content):
    (path := folder / "any.yaml").write_bytes(content)
    try:
        settings = load_configuration(path).settings
    except CorralError:
        return
    path.write_text(settings.to_yaml(), encoding="utf-8")
    assert load_configuration(path).settings.behaviors == settings.behaviors
