"""Reading curves from the event files of ML-Agents."""

import shutil
import struct

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from corral import Client, CorralError
from corral.results import event_files
from corral.results.catalog import RunCatalog
from tests.support.events import write_events
from tests.support.processes import ROOT, posix_only
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD


@pytest.fixture
def run(tmp_path):
    (tmp_path / "results/old/run_logs").mkdir(parents=True)
    return tmp_path / "results/old"


def open_run(run):
    return RunCatalog([run.parent], Client).open(run.name)


def rewards(source):
    return [column.tolist() for column in source.curves()["Lamp", CUMULATIVE_REWARD]]


def test_a_resume_replaces_the_steps_after_its_checkpoint_and_the_break_takes_no_time(run):
    write_events(run / "Lamp", {10: 1, 20: 2, 30: 3, 40: float("nan")})
    source = open_run(run)
    assert source.status().state == "ML-Agents"
    assert rewards(source) == [[10, 20, 30], [1, 2, 3], [1, 2, 3]]
    write_events(run / "Lamp", {20: 5, 30: 6}, began_s=1_800_000_000)
    assert rewards(source) == [[10, 20, 30], [1, 5, 6], [1, 5, 6]]


def claim_length(file, length):
    header = struct.pack("<Q", length)
    file.write(header + struct.pack("<I", masked_crc32c(header)) + b"rest")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write(b"\x07cut"),
        lambda file: file.write(b"\xff" * 99),
        lambda file: RecordWriter(file).write(b"\xff no event"),
        lambda file: claim_length(file, 2**60),
        lambda file: claim_length(file, 2**64 - 1),
    ],
)
def test_the_records_before_a_damaged_one_are_read(run, damage):
    with write_events(run / "Lamp", {10: 1, 20: 2}).open("ab") as file:
        damage(file)
    assert rewards(open_run(run))[2] == [1, 2]


def test_huge_files_are_refused_with_a_command_that_opens_them(run):
    with write_events(run / "Lamp", {10: 1}).open("ab") as file:
        file.truncate(event_files.MAX_BYTES + 1)
    assert "tensorboard --logdir" in open_run(run).full_status().problem


def test_a_run_that_corral_has_continued_begins_with_the_steps_of_mlagents(run):
    shutil.copytree(ROOT / "tests/fixtures/format-2", run, dirs_exist_ok=True)
    steps, _, values = rewards(open_run(run))
    shutil.copy(ROOT / "tests/fixtures/mlagents/Ferry/checkpoint.pt", run / "Lamp")
    write_events(run / "Lamp", {1: -5, 2: -4})
    joined_steps, seconds, joined_values = rewards(open_run(run))
    assert (joined_steps, joined_values) == ([1, 2, *steps], [-5, -4, *values])
    assert seconds == sorted(seconds)


@posix_only("links without privileges")
def test_no_event_file_is_read_through_a_link_out_of_the_run(run, tmp_path):
    (run / "Lamp").symlink_to(write_events(tmp_path / "elsewhere", {10: 1}).parent)
    with pytest.raises(CorralError, match="leads out"):
        open_run(run).curves()
