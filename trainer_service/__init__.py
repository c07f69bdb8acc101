"""The learner and what it shares with the workers. Not a public interface: import `corral`.

Array shapes use these axes throughout:

    R  rows: entries from Unity, each an agent's decision or the end of its episode
    N  steps: decisions whose outcome is known
    B  a batch of rows or steps
    K  continuous action dimensions
    D  discrete branches
    A  K + D
    C  choices, summed over the branches
    H  hidden units
    M  the floats of an agent's memory, which may be none
    Q  sequences of consecutive steps
    S  reward signals
"""

__version__ = "0.3.0"
TORCH_REQUIREMENT = "torch<2.17"
"""The cap in `pyproject.toml`, for the commands that error messages advise."""
