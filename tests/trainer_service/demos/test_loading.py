import struct
from dataclasses import replace

import numpy as np
import pytest

from tests.support.data import make_spec
from tests.support.demos import record, record_expert, write_demo
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.demos.loading import load_demonstrations
from workers.scenes.orchard import Orchard

HYBRID = ActionSpec(1, (4,))
# The agent saw 1 and did (0.25, 1), saw 2 and did (0.5, 2), and ended at 3. Then it began again.
RECORDS = [
    record(1, [0], [0]),
    record(2, [0.25], [1], reward=5),
    record(3, [0.5], [2], reward=6, done=True),
    record(4, [0], [0]),
    record(5, [7.0], [3], reward=8),
]
STEPS = [(1, 0.25, 1, 5, 2), (2, 0.5, 2, 6, 3), (4, 1.0, 3, 8, 5)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Expert.demo"


def load(path, actions=HYBRID, sensors=(1,)):
    return load_demonstrations(make_spec(actions, sensors), path)


def steps(found):
    """Each is an observation, an action, a reward and the next observation."""
    rows = found.rows
    now = found.decision
    then = found.outcome
    seen = rows.observations[0]
    columns = seen[now], rows.continuous[now], rows.discrete[now], rows.reward[then], seen[then]
    return list(map(tuple, np.column_stack(columns).tolist()))


def test_each_observation_is_paired_with_the_action_in_the_next_record(path, caplog):
    found = load(write_demo(path, RECORDS, HYBRID))
    assert steps(found) == STEPS
    assert (found.is_last.tolist(), found.episode.tolist()) == ([False, True, True], [0, 0, 1])
    assert caplog.text == ""


def test_unitys_own_bytes_are_understood(path):
    def unity_record(seen, done):  # By hand, so that our .proto is not checked against itself.
        sensor = b"\x0a\x01\x01\x22\x06\x0a\x04" + struct.pack("<f", seen)
        return b"\x17\x0a\x0d\x6a\x0b" + sensor + b"\x12\x06\x32\x04" + struct.pack("<f", done)

    header = b"\x04\x08\x01\x18\x02".ljust(33, b"\xff")
    brain = b"\x04\x4a\x02\x08\x01"
    path.write_bytes(
        header + brain + unity_record(1, 0) + unity_record(2, 0.5) + b"\x08\x01\x18\x02"
    )
    assert steps(load(path, ActionSpec(1))) == [(1, 0.5, 0, 2)]


def test_a_file_converted_from_2019_holds_the_action_in_the_same_record(path):
    records = [record(1, legacy=[0.25]), record(2, legacy=[0.5]), record(3)]
    write_demo(path, records, None, legacy_action_sizes=[1], legacy_is_continuous=True)
    assert steps(load(path, ActionSpec(1))) == [(1, 0.25, 0, 2), (2, 0.5, 0, 3)]


def test_deprecated_actions_are_not_paired_by_guess_when_a_closed_file_has_lost_its_end(path):
    def cut(is_closed, **also):
        records = [record(n, legacy=[n / 8], **also) for n in range(3)]
        size = len(write_demo(path, records[:2], ActionSpec(1), False).read_bytes())
        path.write_bytes(write_demo(path, records, ActionSpec(1), is_closed).read_bytes()[:size])
        return steps(load(path, ActionSpec(1)))

    with pytest.raises(CorralError, match=r"after 2 of 3 records.* Copy the whole file again"):
        cut(is_closed=True)
    assert cut(is_closed=False) == [(0, 1 / 8, 0, 1)], "only Unity's own files are left unclosed"
    assert cut(is_closed=True, continuous=[0.5]) == [(0, 0.5, 0, 1)]


def test_deprecated_discrete_actions_are_floats(path):
    records = [record(1, legacy=[0, 0]), record(2, legacy=[2, 1])]
    write_demo(path, records, None, legacy_action_sizes=[3, 2])
    assert steps(load(path, ActionSpec(0, (3, 2)))) == [(1, 2, 1, 0, 2)]


def test_an_actuators_actions_count_though_the_file_does_not_declare_them(path):
    assert steps(load(write_demo(path, RECORDS, ActionSpec(1)))) == STEPS


def test_a_folder_is_joined_without_a_step_from_one_file_into_the_next(tmp_path, caplog):
    write_demo(tmp_path / "A_0.demo", RECORDS[:2], HYBRID)
    write_demo(tmp_path / "A.demo", RECORDS, HYBRID)
    write_demo(tmp_path / "B.demo", [], HYBRID)
    for name in ("A.demo.meta", "._A.demo"):
        (tmp_path / name).write_text("not a recording")
    (tmp_path / "C.demo").touch()
    assert steps(load(tmp_path)) == [*STEPS, STEPS[0]]
    assert caplog.messages == [f"{tmp_path / name}.demo holds no steps." for name in "BC"]


@pytest.mark.parametrize("is_closed", [False, True], ids=["crashed", "half copied"])
def test_a_file_cut_at_any_byte_is_read_up_to_its_last_whole_record(path, caplog, is_closed):
    sizes = [len(write_demo(path, RECORDS[:n], HYBRID, False).read_bytes()) for n in range(6)]
    whole = write_demo(path, RECORDS, HYBRID, is_closed).read_bytes()
    for size in range(sizes[2], sizes[5]):
        path.write_bytes(whole[:size])
        caplog.clear()
        assert steps(load(path)) == STEPS[: 1 if size < sizes[3] else 2]
        assert "was cut short" in caplog.text
    for size in range(sizes[2]):
        path.write_bytes(whole[:size])
        with pytest.raises(CorralError, match=r"holds no steps|not a demonstration"):
            load(path)


@pytest.mark.parametrize("is_8_bit", [True, False])
def test_images_match_the_current_sensor_whether_or_not_it_is_compressed(path, is_8_bit):
    shown = []

    def expert(entries):
        shown.append(entries.observations[0][0])
        return np.empty((16, 0)), np.ones((16, 1), int)

    record_expert(path, Orchard, expert, episodes=2)
    found = load(path, Orchard.spec.actions, [ObservationSpec("", (3, 24, 24), is_8_bit=is_8_bit)])
    pictures = found.rows.observations[0][found.decision]
    np.testing.assert_allclose(pictures * (1 if is_8_bit else 255), shown, atol=1e-3)


@pytest.mark.parametrize(
    ("actions", "sensors", "message"),
    [
        (HYBRID, (2,), r"Sensor 0 is 's1' \[1\] in the recording and 's2' \[2\] now"),
        (HYBRID, (1, 3), r"'Agent'. Sensor 1 is missing in the recording and 's3' \[3\] now"),
        (ActionSpec(2, (4,)), (1,), r"1 continuous action\(s\) .* has continuous actions \[2\]"),
        (ActionSpec(1, (5,)), (1,), r"branches \[4\], and the behavior .* branches \[5\]"),
    ],
)
def test_a_difference_from_the_behavior_is_spelled_out(path, actions, sensors, message):
    with pytest.raises(CorralError, match=f"Expert.demo does not fit .*{message}"):
        load(write_demo(path, RECORDS, HYBRID), actions, sensors)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (record(np.nan, [0], [0]), "NaN"),
        (record(1, [0, 0], [0]), "actions of different sizes"),
        (record(1, [0], [0], sensors=(2,)), "has 2 floats"),
    ],
)
def test_an_invalid_record_is_refused(path, last, message):
    with pytest.raises(CorralError, match=message):
        load(write_demo(path, [*RECORDS, last], HYBRID))


@pytest.mark.parametrize("choice", [4, -1])
def test_only_the_steps_whose_choice_is_outside_its_branch_are_left_out(path, caplog, choice):
    records = [record(n, [0], [0, each]) for n, each in enumerate([0, 1, 2, choice, 3, 1])]
    actions = ActionSpec(1, (9, 4))
    found = load(write_demo(path, records, actions), actions)
    assert steps(found) == [
        (n, 0, 0, each, 0, n + 1) for n, each in {0: 1, 1: 2, 3: 3, 4: 1}.items()
    ]
    assert (found.is_last.tolist(), found.episode.tolist()) == ([False, True] * 2, [0] * 4)
    assert f"1 of 5 steps choose {choice} in branch 1, which has 0 to 3" in caplog.text
    with pytest.raises(CorralError, match="Every step makes choices outside"):
        load(write_demo(path, records[2:4], actions), actions)


def test_the_layout_of_2019_is_named(path):
    bare_agent = record(1).info
    bare_agent.reward = 1
    write_demo(path, [bare_agent], None, legacy_stacked_vectors=1, legacy_action_sizes=[4])
    with pytest.raises(CorralError, match=r"layout of ML-Agents 0.11 and older \(2019\)"):
        load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fileFormatVersion: 2\nguid: 0123\n" * 9, "not a demonstration"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "There is no demonstration"),
    ],
)
def test_another_kind_of_file_is_named(path, content, message):
    if content:
        path.write_bytes(content)
    with pytest.raises(CorralError, match=message):
        load(path)


def test_a_path_that_the_system_refuses_is_named(tmp_path):
    with pytest.raises(CorralError, match=r"too long|no demonstration"):
        load(tmp_path / ("x" * 300))


@pytest.mark.parametrize(("package", "red"), [("4.0.0", [0, 3]), ("4.0.1", [0, 1])])
def test_uncompressed_images_are_read_in_the_order_of_the_run(path, package, red):
    records = [record(0, [0], [0], sensors=(6,)) for _ in range(2)]
    for each in records:
        (image,) = each.info.observations
        image.shape[:] = [3, 1, 2]
        image.dimension_properties[:] = [1, 2, 2]
        image.floats.packed = struct.pack("<6f", *range(6))
    spec = make_spec(HYBRID, [ObservationSpec("Eye", (3, 1, 2))])
    spec = replace(spec, package=UnityPackage(package))
    found = load_demonstrations(spec, write_demo(path, records, HYBRID))
    assert found.rows.observations[0][0, 0, 0].tolist() == red


def test_a_terminal_observation_may_be_nan(path):
    records = [record(1, [0], [0]), record(np.nan, [0.5], [2], reward=6, done=True)]
    assert steps(load(write_demo(path, records, HYBRID))) == [(1, 0.5, 2, 6, 0)]
