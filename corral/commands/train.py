"""`corral train`."""

import logging
from pathlib import Path
from typing import Any

import click
from typing_extensions import override

from corral.commands import mlagents_flags
from corral.commands.stats import describe_ledger
from corral.obstacles import refuse_if_nothing_can_train
from corral.run import DEFAULT_ADDRESS, Job, run_job
from corral.signals import catching_signals
from corral.terminal import Terminal, show_logs
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.core.run_stats import RunStats
from trainer_service.stats.tracker import RECENT_EPISODES
from trainer_service.transport.endpoints import Address
from workers.envs.registry import kind_of
from workers.envs.unity.environment import EDITOR_PORT
from workers.scenes import catalog

log = logging.getLogger(__name__)


class _TrainCommand(click.Command):
    """Gives `--env-args` all the words after it, which click has no way to declare."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index, word in enumerate(args):
            name, equals, first = word.partition("=")
            if name == "--env-args":
                unparsed = super().parse_args(ctx, args[:index])
                ctx.params["env_args"] = ([first] if equals else []) + args[index + 1 :]
                return unparsed
        return super().parse_args(ctx, args)


@click.command(
    cls=_TrainCommand,
    params=mlagents_flags.options(),
    short_help="Train an environment, as mlagents-learn does.",
    help="Train an environment with the settings in CONFIG, an ML-Agents YAML file. "
    "Flags override the file, and mean what they mean to mlagents-learn.",
)
@click.argument("config", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--deterministic", is_flag=True, help="Take the likeliest action, never sampling.")
@click.option("--debug", is_flag=True, help="Log more.")
@click.option("--torch", "--tensorflow", "framework", is_flag=True, hidden=True)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help=f"The learner's address.  [default: {DEFAULT_ADDRESS}, or else a free port]",
)
@click.option(
    "--num-workers",
    type=click.IntRange(min=0),
    metavar="N",
    help="Ray actors to share the players; 0 is one worker without Ray.  [default: by the cores]",
)
@click.option(
    "--policy-lag",
    type=click.Choice(["0", "1"]),
    default="1",
    show_default=True,
    help="1 lets players run on during an update; 0 holds them still.",
)
@click.pass_context
def train(
    context: click.Context,
    /,
    config: Path | None,
    deterministic: bool,
    debug: bool,
    framework: bool,
    listen: str | None,
    num_workers: int | None,
    policy_lag: str,
    **flags: Any,
) -> None:
    """Train, and exit with a code that says how the run ended.

    Args:
        context: Its `obj` is the user's environment variables.
        config: The YAML file. Built-in scenes and a few Gymnasium tasks have their own.
        deterministic: Whether no behaviour samples its actions.
        debug: Whether to log more.
        framework: Whether an obsolete choice of framework was made.
        listen: The learner's address.
        num_workers: How many Ray actors.
        policy_lag: "0" for lockstep.
        **flags: The flags that override a key of the file.
    """
    config = config or kind_of(flags["env_path"]).find_config(flags["env_path"])
    overrides = mlagents_flags.overrides(flags)
    configuration = load_configuration(config, overrides, deterministic=deterministic)
    refuse_if_nothing_can_train(configuration)
    settings = configuration.settings.with_seed()
    show_logs(debug=debug or settings.debug)
    if framework or flags["train_model"]:
        log.warning("--torch, --tensorflow and --train are obsolete, and have no effect.")
    if flags["base_port"] is not None and settings.env_settings.env_path is None:
        log.warning("--base-port is for builds. The Editor calls port %d.", EDITOR_PORT)
    log.debug("Settings: %s", settings.model_dump_json(indent=2))

    address = None if listen is None else Address.parse(listen)
    job = Job(settings, context.obj, address, num_workers, lockstep=policy_lag == "0")
    with catching_signals() as stop:
        stats = run_job(job, Terminal(inference=settings.checkpoint_settings.inference), stop)
        _sum_up(settings, stats)
    context.exit(stop.exit_code)


def _sum_up(settings: RunSettings, stats: RunStats) -> None:
    env_path = settings.env_settings.env_path or ""
    for name, behavior in stats.behaviors.items():
        log.info("%s: %s.", name, describe_ledger(behavior.ledger))
        if (reward := behavior.mean_reward) is None:
            continue
        verdict = ""
        if env_path.startswith(catalog.PREFIX):
            target = catalog.find_scene(env_path).target
            verdict = f", {'reaching' if reward >= target else 'short of'} the target of {target:g}"
        episodes = min(behavior.episodes, RECENT_EPISODES)
        log.info("%s: mean reward %.3f in its last %d episodes%s.", name, reward, episodes, verdict)
    if stats.behaviors and (unseen := settings.behaviors.keys() - stats.behaviors.keys()):
        log.warning("No agent of these behaviors appeared: %s.", ", ".join(sorted(unseen)))
