"""`corral stats`."""

import json
from dataclasses import asdict

import click

from corral.client import Client
from corral.terminal import printable
from trainer_service.core.run_stats import BehaviorStats, Ledger, RunStats


@click.command(help="Show how the run at ADDRESS (HOST:PORT) is doing.")
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--cursor",
    type=click.IntRange(0, 2**63),
    help="Add the summaries since this cursor to the JSON; 0 gives all.",
)
def stats(address: str, as_json: bool, cursor: int | None) -> None:
    """Print a run's statistics.

    Args:
        address: The learner's.
        as_json: For a program rather than a person.
        cursor: Where in the history to start.
    """
    with Client(address) as client:
        run = client.stats(cursor)
    click.echo(json.dumps(asdict(run)) if as_json else printable(_describe_run(run)))


def describe_ledger(ledger: Ledger) -> str:
    """Put a ledger into one line.

    Args:
        ledger: A behaviour's.
    """
    parts = [f"{ledger.trained:,} trained", f"{ledger.buffered:,} buffered"]
    if ledger.not_training:
        parts.append(f"{ledger.not_training:,} while not training")
    discards = [f"{n:,} discarded ({reason})" for reason, n in sorted(ledger.discarded.items())]
    return f"{ledger.decisions:,} decisions: {', '.join(parts + (discards or ['0 discarded']))}"


def _describe_run(run: RunStats) -> str:
    lines = [f"{run.run_id}: {run.state}, {run.elapsed_s:,.0f} s, {run.workers} worker(s)"]
    lines += [f"Lesson of {name}: {number}" for name, number in run.lessons.items()]
    for name, behavior in run.behaviors.items():
        lines += ["", name, *(f"  {key:<16}{value}" for key, value in _rows(behavior).items())]
    return "\n".join(lines)


def _rows(behavior: BehaviorStats) -> dict[str, str]:
    figures = {
        "mean reward": behavior.mean_reward,
        "episode length": behavior.episode_length,
        **{tag.removeprefix("Losses/").lower(): loss for tag, loss in behavior.losses.items()},
        "lag": behavior.lag,
    }
    return {
        "step": f"{behavior.step:,} of {behavior.max_steps:,}",
        "steps/s": f"{behavior.steps_per_s:,.0f}",
        **{key: "-" if value is None else f"{value:.4g}" for key, value in figures.items()},
        "policy version": str(behavior.policy_version),
        "ledger": describe_ledger(behavior.ledger),
    }
