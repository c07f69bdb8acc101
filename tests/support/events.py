"""Event files as ML-Agents writes them."""

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD


def write_events(folder, rewards, began_s=1_700_000_000):
    """Write the rewards by step, with a summary every second, and return the file."""
    folder.mkdir(parents=True, exist_ok=True)
    events = [Event(wall_time=began_s, file_version="brain.Event:2")]
    for seconds, (step, reward) in enumerate(rewards.items(), 1):
        for tag, value in ((CUMULATIVE_REWARD, reward), ("Policy/Entropy", 1.0)):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events.append(Event(wall_time=began_s + seconds, step=step, summary=summary))
    path = folder / f"events.out.tfevents.{began_s}.host.1234.0"
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path
