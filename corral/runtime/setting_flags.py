"""The flags that override a key of the YAML file. Nearly all come from `mlagents-learn`.

The command line and `corral.train` share this table. `RunSettings` defines each value's type and
limits, so a flag is checked exactly as the same key in a file would be.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer_service.config.loading import Flags
from trainer_service.config.parsing.document import Key


class _Flag(NamedTuple):
    name: str
    metavar: str | None  # None for a switch
    help: str
    yaml_key: str | None = None  # only where it differs from `keyword`

    @property
    def keyword(self) -> str:
        """The flag's name in `corral.train`, such as `num_envs`."""
        return self.name.removeprefix("--").replace("-", "_")


SETTING_FLAGS = {
    "env_settings": (
        _Flag(
            "--env",
            "PATH",
            "A Unity build, builtin:NAME or gym:ID. Without it: the Editor.",
            "env_path",
        ),
        _Flag("--env-args", "...", "Pass all remaining words to the build."),
        _Flag("--num-envs", "N", "How many players to launch, or auto for as many as help."),
        _Flag("--num-areas", "N", "Training areas in each player's TrainingAreaReplicator."),
        _Flag("--base-port", "PORT", "Player n calls this port plus n. Without it: free ports."),
        _Flag("--seed", "N", "For the networks and the players; -1 picks one."),
        _Flag("--timeout-wait", "SECONDS", "How long a launched player may stay silent."),
        _Flag("--max-lifetime-restarts", "N", "Restarts allowed to a player. Without it: any."),
        _Flag("--restarts-rate-limit-n", "N", "The same, within one period."),
        _Flag("--restarts-rate-limit-period-s", "SECONDS", "That period. Without it: 60."),
        _Flag("--max-player-memory", "SIZE", "Restart a player that outgrows this, such as 4GB."),
    ),
    "checkpoint_settings": (
        _Flag("--run-id", "NAME", "The run's folder within the results folder."),
        _Flag("--results-dir", "PATH", "The results folder."),
        _Flag("--resume", None, "Continue the run from its newest checkpoint."),
        _Flag("--force", None, "Replace the run if it exists."),
        _Flag("--initialize-from", "RUN", "Start at step 0 with a run's or a checkpoint's skill."),
        _Flag("--keep-lesson", None, "With that, also start in the lessons that it had reached."),
        _Flag("--changed-at", "SENSOR:N-M", "Where a sensor gained or lost entries since then."),
        _Flag("--inference", None, "Only play: neither train, save nor stop."),
        _Flag("--checkpoint-seconds", "SECONDS", "The longest time between two saves."),
        _Flag("--load", None, "An old name for --resume.", "load_model"),
        _Flag("--train", None, "Obsolete: training is the default.", "train_model"),
    ),
    "engine_settings": (
        _Flag("--no-graphics", None, "Launch players without a window."),
        _Flag("--no-graphics-monitor", None, "Give a window to the first player only."),
        _Flag("--width", "PIXELS", "Of a player's window."),
        _Flag("--height", "PIXELS", "Of a player's window."),
        _Flag("--quality-level", "N", "Unity's QualitySettings level."),
        _Flag("--time-scale", "FACTOR", "Unity's Time.timeScale."),
        _Flag("--target-frame-rate", "N", "Unity's Application.targetFrameRate."),
        _Flag("--capture-frame-rate", "N", "Unity's Time.captureFramerate."),
    ),
    "torch_settings": (
        _Flag("--torch-device", "DEVICE", "The learner's. Without it: cuda, else cpu.", "device"),
        _Flag("--cuda-graphs", None, "Replay each gradient step as a CUDA graph."),
        _Flag("--tf32", None, "Let a GPU multiply matrices with fewer digits."),
        _Flag("--bf16", None, "Train the large layers in bfloat16, where the hardware has it."),
        _Flag("--eager", None, "Never capture the gradient step."),
    ),
}
"""The flags for each section of the YAML file."""


def overrides(values: Mapping[str, Any]) -> Flags:
    """Group flag values, given by keyword, by YAML section and key. Skip None and False."""
    sections = defaultdict[str, dict[str, Any]](dict)
    for section, flags in SETTING_FLAGS.items():
        for flag in flags:
            if (value := values.get(flag.keyword)) is not None and value is not False:
                sections[section][Key(flag.yaml_key or flag.keyword, origin=flag.name)] = value
    return dict(sections)
