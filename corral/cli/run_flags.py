"""Click options for the fields of `RunRequest`, which defines their types and limits."""

import math
from pathlib import Path
from typing import Any, get_args

import click
from typing_extensions import override

from corral.runtime.listeners import DEFAULT_PORT
from corral.runtime.request import RunRequest, flag_name
from trainer_service.transport.tokens import TOKEN_VARIABLE

FILE = click.Path(path_type=Path, readable=False)


class NumberRange(click.FloatRange):
    """Refuses NaN, which is outside no range."""

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


def _option(keyword: str, help: str | None = None, metavar: str | None = None) -> click.Option:
    """Declare the option for a field of `RunRequest`. An option without help is hidden."""
    field = RunRequest.model_fields[keyword]
    names = [flag_name(keyword)]
    if field.annotation is bool:
        return click.Option(names, is_flag=True, help=help, hidden=not help)
    low = next((limit.ge for limit in field.metadata if hasattr(limit, "ge")), None)
    high = next((limit.le for limit in field.metadata if hasattr(limit, "le")), None)
    types = {int: click.IntRange(low, high), float: float, Path: FILE, str: str}
    kind = types[get_args(field.annotation)[0]]  # the X of `X | None`
    return click.Option(names, type=kind, metavar=metavar, help=help, hidden=not help)


def read_request(**values: Any) -> RunRequest:
    """Build a request from what click parsed for `CONFIG` and these options."""
    return RunRequest.from_flags(values.pop("config"), values.pop("assignments"), values)


CONFIG = click.Argument(["config"], required=False, type=FILE)
DEBUG = _option("debug", "Log more.")
WORKER_DEVICE = _option("worker_device", "Where workers run the policy.  [default: cpu]", "DEVICE")
SET = click.Option(
    ["--set", "assignments"],
    multiple=True,
    metavar="KEY=VALUE",
    help="Change any setting, as in behaviors.Ball.hyperparameters.learning_rate=1e-3.",
)
AUTO = click.Option(
    ["--auto/--no-auto"],
    default=None,
    help="Choose the network's size and the hyperparameters, in place of the file's.  "
    "[default: only without CONFIG]",
)
TARGET_REWARD = _option(
    "target_reward", "Finish each behavior once its score reaches this mean reward.", "REWARD"
)
COMMON = (
    AUTO,
    SET,
    TARGET_REWARD,
    _option("deterministic", "Take the likeliest action, never sampling."),
    _option("torch"),
    _option("tensorflow"),
    _option("token_file", f"Require this token on every call. So does {TOKEN_VARIABLE}.", "PATH"),
)
"""`corral submit` applies these options locally. `LEARNER` and `WORKERS` go to the job."""

LEARNER = (
    DEBUG,
    _option("auto_resume", "Resume the run if it exists, or else start it."),
    _option(
        "resume_from", "Resume at an earlier checkpoint, and set the later ones aside.", "best|STEP"
    ),
    _option("fresh_flags", "Resume without the flags that the run was given before."),
    _option(
        "listen",
        f"The learner's address.  [default: port {DEFAULT_PORT}, or else a free one, on "
        "127.0.0.1; on a cluster, on 0.0.0.0]",
        "HOST:PORT",
    ),
    _option("plaintext", "Do not encrypt, even beyond loopback."),
    _option("tls_cert", "Use this PEM certificate, not a generated one.", "PATH"),
    _option("tls_key", "That certificate's key.", "PATH"),
    _option("metrics_port", "Serve Prometheus.", "PORT"),
    _option(
        "policy_lag",
        "1 lets players run on during an update; 0 holds them still.  [default: 1]",
        "[0|1]",
    ),
)
EXPORT_TO = _option("export_to", "Keep each model current here too, as in Assets/Models.", "FOLDER")
STAY_OPEN = _option(
    "stay_open",
    "With the Editor: save at Stop, and go on at Play, in a new run if the scene has changed.",
)
WORKERS = (
    _option(
        "num_workers",
        "Ray actors to share the players; 0 is one worker without Ray.  "
        "[default: by the cores or the nodes]",
        "N",
    ),
    _option("cpus_per_env", "A cluster's CPUs to reserve for each player.  [default: 1]", "N"),
    _option("gpus_per_env", "A cluster's GPUs to reserve for each player.  [default: 0]", "N"),
    WORKER_DEVICE,
)
CLUSTER = (
    _option(
        "ray_address",
        "Put the workers on this running Ray cluster, of which this machine is a node.",
        "ADDRESS",
    ),
    _option("manifest"),
)
