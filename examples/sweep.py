"""A Ray Tune sweep over `corral.train`. It needs `pip install "ray[tune]"`.

    python examples/sweep.py --samples 8 --steps 100000

Tune runs on a Ray of your own, whose usage reports are yours to set: see docs/plugins.md.
"""

import argparse
from pathlib import Path
from typing import Any

from ray import tune

import corral

SPACE = {
    "behaviors.Ball.hyperparameters.learning_rate": tune.loguniform(1e-4, 1e-2),
    "behaviors.Ball.hyperparameters.num_epoch": tune.choice([2, 3, 5]),
}


def trial(config: dict[str, Any], results: Path, steps: int) -> dict[str, float | None]:
    """Train for `steps` steps with `config`, which has a value for each key of `SPACE`."""
    result = corral.train(
        env="builtin:ball",
        auto=False,
        num_workers=0,  # A trial is already one of Ray's workers.
        results_dir=results,
        run_id=tune.get_context().get_trial_id(),
        set={**config, "behaviors.Ball.max_steps": steps},
    )
    return {"reward": result.stats.behaviors["Ball"].mean_reward}


def _main() -> None:
    parser = argparse.ArgumentParser(description="Search for good settings for builtin:ball.")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments, results = parser.parse_args(), Path("results/sweep").absolute()
    run = tune.with_parameters(trial, results=results, steps=arguments.steps)
    tuner = tune.Tuner(
        tune.with_resources(run, {"cpu": 1}),
        param_space=SPACE,
        tune_config=tune.TuneConfig(metric="reward", mode="max", num_samples=arguments.samples),
        run_config=tune.RunConfig("tune", storage_path=str(results), verbose=0),
    )
    best = tuner.fit().get_best_result()
    assert best.metrics is not None
    print(f"Best: {results / best.metrics['trial_id']}, with {best.config}")


if __name__ == "__main__":
    _main()
