"""The keyword arguments of the Python interface, typed so that an editor can complete them.

Each is the flag of the same name, which `docs/reference/configuration.md` explains. None and False
leave a
flag out, except that `auto=False` is `--no-auto`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

_Path = str | os.PathLike[str] | None


class PlayerOptions(TypedDict, total=False):
    """How players are started. `set` maps dotted keys of the configuration to values."""

    env: _Path
    env_args: Sequence[Any] | None
    num_envs: int | Literal["auto"] | None
    num_areas: int | None
    base_port: int | None
    seed: int | None
    timeout_wait: float | None
    max_player_memory: int | str | None
    no_graphics: bool
    no_graphics_monitor: bool
    width: int | None
    height: int | None
    quality_level: int | None
    time_scale: float | None
    target_frame_rate: int | None
    capture_frame_rate: int | None
    set: Mapping[str, Any] | None


class TrainOptions(PlayerOptions, total=False):
    """The flags of `corral train`."""

    max_lifetime_restarts: int | None
    restarts_rate_limit_n: int | None
    restarts_rate_limit_period_s: float | None

    run_id: str | None
    results_dir: _Path
    resume: bool
    fresh_flags: bool
    auto_resume: bool
    resume_from: int | Literal["best"] | None
    force: bool
    initialize_from: _Path
    keep_lesson: bool
    changed_at: str | None
    inference: bool
    checkpoint_seconds: float | None
    stay_open: bool
    export_to: _Path

    auto: bool | None
    target_reward: float | None
    deterministic: bool
    policy_lag: Literal[0, 1] | None
    debug: bool

    torch_device: str | None
    cuda_graphs: bool
    tf32: bool
    bf16: bool
    eager: bool

    listen: str | None
    token_file: _Path
    plaintext: bool
    tls_cert: _Path
    tls_key: _Path
    metrics_port: int | None

    num_workers: int | None
    worker_device: str | None
    ray_address: str | None
    cpus_per_env: float | None
    gpus_per_env: float | None
