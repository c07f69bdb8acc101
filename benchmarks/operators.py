"""How many operators an update launches, counted on meta tensors so that no GPU is needed.

    python -m benchmarks.operators

A GPU takes about as long to launch a small operator as to run it. Views are not counted, since
they launch nothing.
"""

from collections import Counter
from typing import Any, NamedTuple
from unittest.mock import patch

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override

from benchmarks.updates import CASES, Case, build
from trainer_service.compute.soap import SOAP


class _OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[str] = Counter()

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.counts[func.overloadpacket.__name__] += 1
        if func.overloadpacket is torch.ops.aten._fused_adam_:
            return None  # It has no meta kernel, and changes no shape.
        return func(*args, **(kwargs or {}))


class Operators(NamedTuple):
    """Counts by operator name."""

    prepare: Counter[str]
    step: Counter[str]


def count_operators(case: Case) -> Operators:
    """Count the operators in an update's `prepare`, and in its first eager gradient step."""
    optimizer, experience = build(case, torch.device("meta"), captures=False)
    # SOAP computes its bases on the CPU, from values that meta tensors do not have.
    with _OperatorCounter() as in_prepare, patch.object(SOAP, "begin_update"):
        minibatch = next(iter(optimizer.prepare(experience, progress=0.0).minibatches))
    with _OperatorCounter() as in_step:
        optimizer.update(minibatch)
    return Operators(in_prepare.counts, in_step.counts)


@click.command(help=__doc__)
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True)
@click.option("--by-name", is_flag=True, help="Also list each operator's count.")
def _main(names: list[str], by_name: bool) -> None:
    print("| Case | In `prepare` | In a gradient step |\n|---|---|---|")
    for name in names or CASES:
        prepare, step = count_operators(CASES[name])
        print(f"| {name} | {prepare.total():,} | {step.total():,} |")
        if by_name:
            print(f"prepare: {dict(prepare.most_common())}\nstep: {dict(step.most_common())}")


if __name__ == "__main__":
    _main()
