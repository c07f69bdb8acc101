"""How many GPUs a job or a task must reserve from Ray."""

import re


def gpus_for_device(device: str | None) -> int:
    """Count the GPUs to reserve for a `--torch-device`.

    A process sees only the GPUs that it has reserved, so cuda:N needs N + 1 of them.
    """
    if match := re.fullmatch(r"cuda(?::(\d+))?", device or ""):
        return int(match[1] or 0) + 1
    return 0
