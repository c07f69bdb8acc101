"""Workers as actors on an embedded Ray, which places and restarts them and carries no data."""

import os
from typing import Any

import ray

from workers.plan import PoolPlan, WorkerPlan

_MAX_RESTARTS = 3
_OBJECT_STORE_BYTES = 80 << 20  # Ray's least; it would otherwise claim a third of the memory.


class RolloutActor:
    """One worker in a process of Ray's."""

    def run(self, plan_json: str) -> None:
        """Work until the learner says stop.

        Args:
            plan_json: A `WorkerPlan`.
        """
        from workers.worker import Worker  # Ray's driver would import it for nothing.

        plan = WorkerPlan.from_json(plan_json)
        # A Gymnasium environment runs in this process, and expects the user's surroundings.
        os.chdir(plan.players.working_dir)
        os.environ.update(plan.players.environ)
        Worker(plan).run()


def run_on_ray(plan: PoolPlan) -> None:
    """Start Ray and the actors, and wait for them all.

    Args:
        plan: With a `ray_folder`. This process must have `quiet_ray.environment` for it.
    """
    assert plan.ray_folder is not None
    ray.init(
        address="local",  # The default would join whichever cluster was last started here.
        include_dashboard=False,
        num_cpus=len(plan.workers),
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=str(plan.ray_folder / "ray"),  # Ray opens this to everyone, but not its parent.
    )
    options = ray.remote(num_cpus=1, max_restarts=_MAX_RESTARTS, max_task_retries=_MAX_RESTARTS)
    actor_class = options(RolloutActor)
    actors: list[Any] = [actor_class.remote() for _ in plan.workers]
    jobs = zip(actors, plan.workers, strict=True)
    ray.get([actor.run.remote(worker.to_json()) for actor, worker in jobs])
