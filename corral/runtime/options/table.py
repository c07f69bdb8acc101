"""Every option of a run, declared once.

The classes type the keywords of `corral.train`, so that an editor completes them. The same
declarations give the commands their flags, and `docs/reference/options.md` its tables.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from corral.runtime.options.declaration import Group, Option, read_table

DEFAULT_PORT = 7600

_Path = str | os.PathLike[str] | None

# The commands that have an option. An option that names no commands is for `_RESUMING`.
_RESUMING = {"train", "learner", "submit"}
_ONE_RUN = _RESUMING | {"distill", "exploit"}
_TRAINING = _ONE_RUN | {"tune"}
_WITH_WORKERS = _ONE_RUN - {"learner"}
_WITH_PLAYERS = _WITH_WORKERS | {"tune", "evaluate", "worker"}


class PlayerOptions(TypedDict, total=False):
    """The keywords of `corral.evaluate` and `corral.train` that say how players are started."""

    env: Annotated[
        _Path,
        Option(
            "The game to play: a Unity build, builtin:NAME or gym:ID.",
            Group.COMMON,
            metavar="PATH",
            commands=_WITH_PLAYERS | {"init", "export"},
            key="env_settings.env_path",
            default="the Unity Editor",
            other_defaults={"export": "the run's own build"},
            is_remembered=True,
            is_from_mlagents=True,
            details="See [Environments](../how-to/environments.md).",
        ),
    ]
    num_envs: Annotated[
        int | Literal["auto"] | None,
        Option(
            "How many copies of the game (players) to launch. With auto, a training run adds "
            "players for as long as they speed it up.",
            Group.COMMON,
            metavar="N",
            commands=_WITH_PLAYERS | {"export"},
            key="env_settings.num_envs",
            default="1",
            is_remembered=True,
            is_from_mlagents=True,
            details="More than one player needs `--env`.",
        ),
    ]
    no_graphics: Annotated[
        bool,
        Option(
            "Launch the players without a window or rendering.",
            Group.COMMON,
            commands=_WITH_PLAYERS | {"init", "export"},
            key="engine_settings.no_graphics",
            is_remembered=True,
            is_from_mlagents=True,
            details="Each player gets `-nographics -batchmode`.",
        ),
    ]
    seed: Annotated[
        int | None,
        Option(
            "The random seed of the networks, the actions and the players. With -1, corral picks "
            "a seed.",
            Group.COMMON,
            metavar="N",
            commands=_TRAINING | _WITH_PLAYERS | {"init", "export"},
            key="env_settings.seed",
            default="-1",
            other_defaults={"worker": "the run's seed"},
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    set: Annotated[
        Mapping[str, Any] | None,
        Option(
            "Change any setting of the YAML file, as in behaviors.Ball.max_steps=1e6. Repeat the "
            "flag to change several.",
            Group.COMMON,
            metavar="KEY=VALUE",
            commands=_TRAINING | _WITH_PLAYERS | {"check"},
            is_remembered=True,
            is_forwarded=False,
            details="In Python, `set` is a dict from dotted keys to values.",
        ),
    ]
    env_args: Annotated[
        Sequence[Any] | None,
        Option(
            "Pass all remaining words of the command to the build.",
            Group.PLAYERS,
            metavar="...",
            commands=_WITH_PLAYERS | {"init", "export"},
            key="env_settings.env_args",
            is_remembered=True,
            is_from_mlagents=True,
            details="In Python, `env_args` is a list of words.",
        ),
    ]
    num_areas: Annotated[
        int | None,
        Option(
            "How many training areas each player's TrainingAreaReplicator makes.",
            Group.PLAYERS,
            metavar="N",
            commands=_TRAINING | _WITH_PLAYERS,
            key="env_settings.num_areas",
            default="1",
            other_defaults={"worker": "the run's number"},
            is_remembered=True,
            is_from_mlagents=True,
            details="It also sets the copies of a built-in scene's agents or of a Gymnasium "
            "environment.",
        ),
    ]
    base_port: Annotated[
        int | None,
        Option(
            "The port that the first player connects to. Each further player takes the next port.",
            Group.PLAYERS,
            metavar="PORT",
            commands=(_WITH_PLAYERS - {"tune"}) | {"init"},
            key="env_settings.base_port",
            default="free ports",
            is_remembered=True,
            is_from_mlagents=True,
            details="The Editor always connects to port 5004.",
        ),
    ]
    timeout_wait: Annotated[
        float | None,
        Option(
            "How long a launched player may stay silent before it counts as hung.",
            Group.PLAYERS,
            metavar="SECONDS",
            commands=_WITH_PLAYERS | {"init"},
            key="env_settings.timeout_wait",
            default="60",
            is_remembered=True,
            is_from_mlagents=True,
            details="Time that a player spends waiting for the learner does not count. A resumed "
            "run waits half this long for "
            "[an absent behaviour](resuming.md#what-may-change-before-a-resume).",
        ),
    ]
    max_player_memory: Annotated[
        int | str | None,
        Option(
            "Restart a player whose memory grows beyond this size, such as 4GB or 512MiB.",
            Group.PLAYERS,
            metavar="SIZE",
            commands=_WITH_PLAYERS,
            key="env_settings.max_player_memory",
            default="no limit",
            is_remembered=True,
        ),
    ]
    no_graphics_monitor: Annotated[
        bool,
        Option(
            "Give a window to the first player only.",
            Group.ENGINE,
            commands=_WITH_PLAYERS,
            key="engine_settings.no_graphics_monitor",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    width: Annotated[
        int | None,
        Option(
            "The width of each player's window.",
            Group.ENGINE,
            metavar="PIXELS",
            commands=_TRAINING | {"evaluate"},
            key="engine_settings.width",
            default="84",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    height: Annotated[
        int | None,
        Option(
            "The height of each player's window.",
            Group.ENGINE,
            metavar="PIXELS",
            commands=_TRAINING | {"evaluate"},
            key="engine_settings.height",
            default="84",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    quality_level: Annotated[
        int | None,
        Option(
            "The graphics quality, as a level of Unity's QualitySettings.",
            Group.ENGINE,
            metavar="N",
            commands=_TRAINING | {"evaluate"},
            key="engine_settings.quality_level",
            default="5",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    time_scale: Annotated[
        float | None,
        Option(
            "How many times faster than real time the game runs (Time.timeScale).",
            Group.ENGINE,
            metavar="FACTOR",
            commands=_TRAINING | {"evaluate"},
            key="engine_settings.time_scale",
            default="20",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    target_frame_rate: Annotated[
        int | None,
        Option(
            "The most frames that a player renders per second, or -1 for no limit "
            "(Application.targetFrameRate).",
            Group.ENGINE,
            metavar="N",
            commands=_TRAINING,
            key="engine_settings.target_frame_rate",
            default="-1",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    capture_frame_rate: Annotated[
        int | None,
        Option(
            "Advance the game's clock as if it ran at this many frames per second "
            "(Time.captureFramerate).",
            Group.ENGINE,
            metavar="N",
            commands=_TRAINING,
            key="engine_settings.capture_frame_rate",
            default="60",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]


class TrainOptions(PlayerOptions, total=False):
    """The keywords of `corral.train`.

    None and False leave an option out, except that `auto=False` is `--no-auto`.
    """

    run_id: Annotated[
        str | None,
        Option(
            "The run's name, which is also its folder in the results folder.",
            Group.COMMON,
            metavar="NAME",
            commands=_ONE_RUN,
            key="checkpoint_settings.run_id",
            default="ppo",
            other_defaults={
                "distill": "the teacher's name with -small",
                "exploit": "the model's name with -exploiter",
            },
            is_from_mlagents=True,
        ),
    ]
    resume: Annotated[
        bool,
        Option(
            "Continue the run from its newest checkpoint, with its earlier game and flags.",
            Group.COMMON,
            key="checkpoint_settings.resume",
            is_from_mlagents=True,
            details="Without `CONFIG`, the run keeps its own configuration. See "
            "[Stopping and resuming](resuming.md).",
        ),
    ]
    force: Annotated[
        bool,
        Option(
            "Replace the run if it exists.",
            Group.COMMON,
            commands=_ONE_RUN,
            key="checkpoint_settings.force",
            is_from_mlagents=True,
            details="The old run is deleted only once the first behaviour is ready to train, and "
            "your own files in its folder stay. A live run, or a folder that is not a "
            "run, is refused. The key in a YAML file is ignored.",
        ),
    ]
    auto: Annotated[
        bool | None,
        Option(
            "Let corral choose the network's size and the hyperparameters, in place of those in "
            "CONFIG.",
            Group.COMMON,
            commands=_RESUMING | {"tune"},
            default="on if there is no CONFIG",
            is_forwarded=False,
            details="A resume keeps the choice, which the run's `configuration.yaml` records as "
            "`auto_flag`. See [the guide to `--auto`](../how-to/auto.md).",
        ),
    ]
    max_steps: Annotated[
        int | None,
        Option(
            "Stop training a behavior at this step, such as 5e6. The default does not hold beside "
            "--max-time, or with --auto, which trains until the agent has stopped improving.",
            Group.COMMON,
            metavar="N",
            key="default_settings.max_steps",
            default="500000",
            is_remembered=True,
        ),
    ]
    max_time: Annotated[
        str | float | None,
        Option(
            "Stop training after this long, such as 45m or 8h, counted over all resumes.",
            Group.COMMON,
            metavar="TIME",
            key="default_settings.max_time",
            is_remembered=True,
            details="A plain number is in seconds. See [how long to train]"
            "(../how-to/auto.md#choose-how-long-to-train).",
        ),
    ]
    target_reward: Annotated[
        float | None,
        Option(
            "Stop training a behavior once its score reaches this mean reward.",
            Group.COMMON,
            metavar="REWARD",
            commands=_ONE_RUN,
            key="default_settings.target_reward",
            is_remembered=True,
        ),
    ]
    export_to: Annotated[
        _Path,
        Option(
            "Keep a copy of each behavior's newest model in this folder, such as Assets/Models.",
            Group.COMMON,
            metavar="FOLDER",
            commands=_ONE_RUN - {"submit"},
            is_remembered=True,
            details="See [Changing the game](../how-to/changing-game.md).",
        ),
    ]
    stay_open: Annotated[
        bool,
        Option(
            "Keep training in the Editor: save at Stop, and continue at the next Play. A changed "
            "scene continues in a new run.",
            Group.COMMON,
            commands={"train"},
            details="See [Changing the game](../how-to/changing-game.md).",
        ),
    ]

    results_dir: Annotated[
        _Path,
        Option(
            "The folder that holds the folders of all runs.",
            Group.RESULTS,
            metavar="PATH",
            commands=_TRAINING,
            key="checkpoint_settings.results_dir",
            default="results",
            is_from_mlagents=True,
        ),
    ]
    checkpoint_seconds: Annotated[
        float | None,
        Option(
            "The longest time between two checkpoints.",
            Group.RESULTS,
            metavar="SECONDS",
            commands=_TRAINING,
            key="checkpoint_settings.checkpoint_seconds",
            default="300",
            is_remembered=True,
        ),
    ]
    auto_resume: Annotated[
        bool,
        Option(
            "Resume the run if it exists, and otherwise start it.",
            Group.RESULTS,
            details="A new run starts from any `--initialize-from`. It cannot go with `--force`.",
        ),
    ]
    resume_from: Annotated[
        int | Literal["best"] | None,
        Option(
            "Resume at the best checkpoint or at this step, and set the later checkpoints aside.",
            Group.RESULTS,
            metavar="best|STEP",
            minimum=0,
            maximum=10**18,
            details="See [Changing the game](../how-to/changing-game.md).",
        ),
    ]
    fresh_flags: Annotated[
        bool,
        Option(
            "Resume without the flags that the run was given before.",
            Group.RESULTS,
        ),
    ]
    inference: Annotated[
        bool,
        Option(
            "Only play the policy. The run does not train, save or stop by itself.",
            Group.RESULTS,
            key="checkpoint_settings.inference",
            is_from_mlagents=True,
            details="Use it with `--resume`, or with `--initialize-from` and a new run id, under "
            "which it writes TensorBoard events and `stats.csv`.",
        ),
    ]

    initialize_from: Annotated[
        _Path,
        Option(
            "Start at step 0 with the weights of another run or of a checkpoint.",
            Group.TRANSFER,
            metavar="RUN",
            commands=_RESUMING | {"tune"},
            key="checkpoint_settings.initialize_from",
            is_from_mlagents=True,
            details="The network is [grown to fit the scene](../how-to/changing-game.md). A new "
            "behaviour starts afresh, with a warning. If `resume` is set too, the one on "
            "the command line wins, or else `resume`.",
        ),
    ]
    keep_lesson: Annotated[
        bool,
        Option(
            "With --initialize-from, start at the source run's lessons.",
            Group.TRANSFER,
            commands=_RESUMING | {"tune"},
            key="checkpoint_settings.keep_lesson",
        ),
    ]
    changed_at: Annotated[
        str | None,
        Option(
            "With --initialize-from, the positions at which a sensor gained or lost entries, as "
            "in VectorSensor:2-4.",
            Group.TRANSFER,
            metavar="SENSOR:N-M",
            commands=_RESUMING | {"tune"},
            key="checkpoint_settings.changed_at",
        ),
    ]

    max_lifetime_restarts: Annotated[
        int | None,
        Option(
            "How often each player may be restarted during the run.",
            Group.PLAYERS,
            metavar="N",
            commands=_WITH_PLAYERS,
            key="env_settings.max_lifetime_restarts",
            default="no limit",
            is_remembered=True,
            is_from_mlagents=True,
            details="-1 also means no limit.",
        ),
    ]
    restarts_rate_limit_n: Annotated[
        int | None,
        Option(
            "How often each player may be restarted within --restarts-rate-limit-period-s.",
            Group.PLAYERS,
            metavar="N",
            commands=_WITH_PLAYERS,
            key="env_settings.restarts_rate_limit_n",
            default="no limit",
            is_remembered=True,
            is_from_mlagents=True,
            details="If only the period is given, the limit is 1.",
        ),
    ]
    restarts_rate_limit_period_s: Annotated[
        float | None,
        Option(
            "The period over which --restarts-rate-limit-n counts restarts.",
            Group.PLAYERS,
            metavar="SECONDS",
            commands=_WITH_PLAYERS,
            key="env_settings.restarts_rate_limit_period_s",
            default="60",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]

    policy_lag: Annotated[
        int | None,
        Option(
            "With 1, the players keep playing while the policy is updated. With 0, they wait for "
            "each update.",
            Group.LEARNING,
            metavar="N",
            commands=_ONE_RUN,
            default="1",
            minimum=0,
            maximum=1,
            is_remembered=True,
            details="With 0, one player and a `--seed`, a run repeats exactly if the scene does.",
        ),
    ]
    deterministic: Annotated[
        bool,
        Option(
            "Always take the likeliest action, instead of sampling one.",
            Group.LEARNING,
            commands=_RESUMING | {"evaluate"},
            key="default_settings.network_settings.deterministic",
            is_remembered=True,
            is_from_mlagents=True,
        ),
    ]
    mean_actions: Annotated[
        bool | None,
        Option(
            "Have the models take the mean of their continuous actions, which is steadier, and "
            "still sample their discrete actions.",
            Group.LEARNING,
            commands=_RESUMING | {"evaluate", "export"},
            key="default_settings.mean_actions",
            default="only with smoothness",
            is_remembered=True,
            details="See [Steer smoothly](../how-to/shaping.md#steer-smoothly).",
        ),
    ]
    demo: Annotated[
        _Path,
        Option(
            "Learn from this .demo file, or from those in this folder. With --auto, corral chooses "
            "how. Without it, the file's behavioral_cloning decides.",
            Group.LEARNING,
            metavar="PATH",
            commands=_RESUMING | {"tune"},
            key="default_settings.behavioral_cloning.demo_path",
            is_remembered=True,
            details="See [Shaping](../how-to/shaping.md#learn-from-your-own-play).",
        ),
    ]
    opponent: Annotated[
        _Path,
        Option(
            "Add this run, checkpoint or ONNX file to the opponents of self-play.",
            Group.LEARNING,
            metavar="MODEL",
            commands=_RESUMING | {"tune"},
            key="default_settings.self_play.opponents",
            is_remembered=True,
            details="See [Train an opponent](../how-to/opponents.md#play-an-earlier-agent).",
        ),
    ]
    versus: Annotated[
        _Path,
        Option(
            "Train only against this run, checkpoint or ONNX file, instead of by self-play.",
            Group.LEARNING,
            metavar="MODEL",
            commands=_RESUMING | {"tune"},
            key="default_settings.versus",
            is_remembered=True,
        ),
    ]
    debug: Annotated[
        bool,
        Option(
            "Log the details that help to find a fault.",
            Group.LEARNING,
            commands=_ONE_RUN | {"worker"},
            is_from_mlagents=True,
            details="`debug: true` at the top of a YAML file does the same for a run.",
        ),
    ]

    torch_device: Annotated[
        str | None,
        Option(
            "The device that trains the networks, such as cpu or cuda:1.",
            Group.HARDWARE,
            metavar="DEVICE",
            commands=_TRAINING,
            key="torch_settings.device",
            default="the faster of cuda and cpu",
            is_remembered=True,
            is_from_mlagents=True,
            details="See [GPUs](../how-to/gpu.md).",
        ),
    ]
    num_workers: Annotated[
        int | None,
        Option(
            "How many worker processes share the players. With 0, one worker runs without Ray, "
            "which starts sooner.",
            Group.HARDWARE,
            metavar="N",
            commands=_WITH_WORKERS,
            default="chosen from the cores or the nodes",
            minimum=0,
            is_remembered=True,
            details="On one machine the default is a quarter of the cores, from 1 to "
            "`--num-envs`. If Ray fails or takes over 60 s to start, the run goes on "
            "without Ray, with a warning.",
        ),
    ]
    worker_device: Annotated[
        str | None,
        Option(
            "The device on which workers run the policy.",
            Group.HARDWARE,
            metavar="DEVICE",
            commands=_WITH_WORKERS | {"worker"},
            default="cpu",
            is_remembered=True,
            details="Any device but `cpu` uses torch instead of ONNX Runtime.",
        ),
    ]
    cuda_graphs: Annotated[
        bool,
        Option(
            "Replay each gradient step as a CUDA graph.",
            Group.HARDWARE,
            commands=_TRAINING,
            key="torch_settings.cuda_graphs",
            is_remembered=True,
            details="See [GPUs](../how-to/gpu.md).",
        ),
    ]
    tf32: Annotated[
        bool,
        Option(
            "Let a GPU multiply matrices faster, with fewer digits (TF32).",
            Group.HARDWARE,
            commands=_TRAINING,
            key="torch_settings.tf32",
            is_remembered=True,
        ),
    ]
    bf16: Annotated[
        bool | None,
        Option(
            "Train the large layers in bfloat16, if the hardware supports it.",
            Group.HARDWARE,
            commands=_TRAINING,
            key="torch_settings.bf16",
            default="with --auto, for a large network on the CPU",
            is_remembered=True,
        ),
    ]
    eager: Annotated[
        bool,
        Option(
            "Run each gradient step in plain PyTorch, instead of capturing the step once and "
            "replaying it.",
            Group.HARDWARE,
            commands=_TRAINING,
            key="torch_settings.eager",
            is_remembered=True,
        ),
    ]

    listen: Annotated[
        str | None,
        Option(
            "The address at which workers and commands reach the learner.",
            Group.NETWORK,
            metavar="HOST:PORT",
            commands=_ONE_RUN,
            default=f"127.0.0.1:{DEFAULT_PORT}, or a free port if that is taken",
            is_remembered=True,
            details="On a cluster, the default host is `0.0.0.0`. Calls need a "
            "[token](security.md), which your own commands find.",
        ),
    ]
    token_file: Annotated[
        _Path,
        Option(
            "Require the token in this file on every call to the learner. The variable "
            "CORRAL_TOKEN can hold the token instead.",
            Group.NETWORK,
            metavar="PATH",
            is_remembered=True,
            is_forwarded=False,
            details="See [Security](security.md).",
        ),
    ]
    plaintext: Annotated[
        bool,
        Option(
            "Do not encrypt connections to the learner, even from other machines.",
            Group.NETWORK,
            commands=_ONE_RUN,
            is_remembered=True,
        ),
    ]
    tls_cert: Annotated[
        _Path,
        Option(
            "Encrypt connections with this PEM certificate, instead of a generated one.",
            Group.NETWORK,
            metavar="PATH",
            commands=_ONE_RUN,
            is_remembered=True,
        ),
    ]
    tls_key: Annotated[
        _Path,
        Option(
            "The private key for --tls-cert.",
            Group.NETWORK,
            metavar="PATH",
            commands=_ONE_RUN,
            is_remembered=True,
        ),
    ]
    metrics_port: Annotated[
        int | None,
        Option(
            "Serve the run's statistics to Prometheus on this port.",
            Group.NETWORK,
            metavar="PORT",
            commands=_ONE_RUN,
            minimum=1,
            maximum=65535,
            is_remembered=True,
            details="See [the learner's interface](rpc.md).",
        ),
    ]

    ray_address: Annotated[
        str | None,
        Option(
            "Put the workers on the Ray cluster at this address. This machine must be one of the "
            "cluster's nodes.",
            Group.CLUSTER,
            metavar="ADDRESS",
            commands={"train"},
            is_remembered=True,
            details="See [Clusters](../how-to/clusters.md).",
        ),
    ]
    cpus_per_env: Annotated[
        float | None,
        Option(
            "How many of the cluster's CPUs to reserve for each player.",
            Group.CLUSTER,
            metavar="N",
            commands=_WITH_WORKERS,
            default="1",
            is_remembered=True,
        ),
    ]
    gpus_per_env: Annotated[
        float | None,
        Option(
            "How many of the cluster's GPUs to reserve for each player.",
            Group.CLUSTER,
            metavar="N",
            commands=_WITH_WORKERS,
            default="0",
            is_remembered=True,
        ),
    ]


class AllOptions(TrainOptions, total=False):
    """Adds the options that neither an editor nor `--help` should offer."""

    load: Annotated[
        bool,
        Option(
            "This is an old name for --resume.",
            Group.OBSOLETE,
            key="checkpoint_settings.load_model",
            is_from_mlagents=True,
        ),
    ]
    train: Annotated[
        bool,
        Option(
            "This flag has no effect, since training is the default.",
            Group.OBSOLETE,
            key="checkpoint_settings.train_model",
            is_from_mlagents=True,
        ),
    ]
    torch: Annotated[
        bool,
        Option(
            "This flag has no effect, since corral always uses PyTorch.",
            Group.OBSOLETE,
            is_forwarded=False,
            is_from_mlagents=True,
        ),
    ]
    tensorflow: Annotated[
        bool,
        Option(
            "This flag has no effect, since corral never uses TensorFlow.",
            Group.OBSOLETE,
            is_forwarded=False,
            is_from_mlagents=True,
        ),
    ]
    manifest: Annotated[
        _Path,
        Option(
            "The file in which corral submit describes a job to the job's own run.",
            Group.INTERNAL,
            metavar="PATH",
            commands={"train"},
        ),
    ]


OPTIONS = read_table(AllOptions)
"""Every option by keyword, in the order of `--help`."""
