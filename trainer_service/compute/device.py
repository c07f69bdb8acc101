"""Finding the torch devices that work, setting them up, and explaining a GPU's errors."""

import ctypes
import logging
import os
import platform
import re
import subprocess
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from trainer_service import TORCH_REQUIREMENT
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line

log = logging.getLogger(__name__)

# Older torch calls cuBLAS deterministic only with this, which it reads at its first product.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

CPU = torch.device("cpu")
_WHEELS = {580: "cu130", 570: "cu128", 525: "cu126"}  # by the oldest NVIDIA driver that runs them
_OLD_CARD_WHEEL = "cu126"
_OLDEST_NEW_CARD = 7.5  # compute capability; a GTX 1080 has 6.1
_FIXES = {
    "out of memory": "Free the GPU's memory, or choose another with --torch-device cuda:N.",
    "invalid device": "nvidia-smi lists the GPUs and their numbers.",
}
_OUT_OF_MEMORY = re.compile(
    "out of memory|ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory|not enough memory"
    # cuDNN says these when no algorithm's workspace fits.
    "|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
_GPU_ERROR = re.compile("CUDA|cuDNN|CUDNN_STATUS|CUBLAS_STATUS")
_MAX_QUEUED_STEPS = 2
_QUERY_TIMEOUT_S = 10.0
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class NvidiaGpu(NamedTuple):
    """A GPU as its driver reports it, whether or not torch can use it."""

    name: str
    driver: str
    capability: float


def usable_devices(requested: str | None) -> list[torch.device]:
    """Return the device that `--torch-device` requests, or else any working GPU and the CPU.

    Raises:
        CorralError: The requested device does not work.
    """
    if requested is not None:
        if problem := _device_error(requested):
            raise CorralError(f"Cannot use the torch device {requested!r}: {problem}")
        return [torch.device(requested)]
    with warnings.catch_warnings(action="ignore"):
        # Unlike `is_available`, this also counts a GPU whose driver is too old.
        is_seen_by_torch = torch.cuda.device_count() > 0
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (is_seen_by_torch or find_nvidia_gpu()):
        return [CPU]
    if problem := _device_error("cuda"):
        log.warning("Training on the CPU, since torch cannot drive the GPU: %s", problem)
        return [CPU]
    return [torch.device("cuda"), CPU]


def find_nvidia_gpu() -> NvidiaGpu | None:
    """Ask `nvidia-smi`, which comes with the driver, for the first GPU."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        table = subprocess.check_output(query, text=True, timeout=_QUERY_TIMEOUT_S)
        if row := re.match(r"(.+), (\d+[.\d]*), (\d+\.\d+)", table):
            return NvidiaGpu(row[1], row[2], float(row[3]))
    return None


def describe_software(gpu: NvidiaGpu | None) -> str:
    """Name the torch wheel and the NVIDIA driver, in a sentence."""
    wheel = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    driver = f"the {gpu.name} has the driver {gpu.driver}" if gpu else "no NVIDIA driver answers"
    return f"This is torch {torch.__version__} {wheel}, and {driver}."


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and is_supported is not None and is_supported()


def keep_freed_memory() -> None:
    """Keep glibc from returning a step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # bytes; the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


@contextmanager
def gpu_options(device: torch.device, *, tf32: bool, is_repeatable: bool) -> Iterator[None]:
    """Set torch's process-wide GPU options, and restore them for the caller of `corral.train`.

    Args:
        is_repeatable: Use only kernels that sum in a fixed order, which are slower.
    """
    with ExitStack() as stack:
        stack.enter_context(_float32_precision(tf32=tf32))
        stack.enter_context(_without_compiled_kernels())
        if is_repeatable:
            stack.enter_context(_deterministic_algorithms())
        if sys.platform == "win32" and device.type == "cuda":
            stack.enter_context(within_free_memory(device))
        yield


@contextmanager
def within_free_memory(device: torch.device, share: float = 0.95) -> Iterator[None]:
    """Make torch raise an error once it needs more than a share of a GPU's free memory.

    Windows' driver would move the excess to RAM instead, which slows training many times over.
    """
    index = torch.cuda.current_device() if device.index is None else device.index
    free_bytes, total_bytes = torch.cuda.mem_get_info(index)
    allowed_bytes = torch.cuda.memory_reserved(index) + share * free_bytes
    before = torch.cuda.get_per_process_memory_fraction(index)
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / total_bytes, index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_errors(device: torch.device, behavior: str, advice: str) -> Iterator[None]:
    """Turn a lack of memory and a GPU's errors into `CorralError`. `advice` is for the former."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        log.debug("torch failed here.", exc_info=True)
        if is_out_of_memory(error):
            raise CorralError(f"{behavior} needs more memory than {device} has. {advice}") from None
        if not _GPU_ERROR.search(str(error)):
            raise
        raise CorralError(
            f"The GPU failed while training {behavior}: {_first_line(error)}. "
            f"{describe_software(find_nvidia_gpu())} Go on with --resume. If it happens again, "
            "lower batch_size, update the driver, or add --torch-device cpu."
        ) from None


class RunAheadLimit:
    """Keeps the host at most a few gradient steps ahead of a GPU.

    The host could queue a whole update's CUDA graphs at once. Its clock, which times the interim
    weights and a stop, would then say nothing of the GPU's progress.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._queued: deque[torch.cuda.Event] = deque()

    def record_step(self) -> None:
        if self._is_gpu:
            self._queued.append(torch.cuda.Event(blocking=True))
            self._queued[-1].record()
            if len(self._queued) > _MAX_QUEUED_STEPS:
                self._queued.popleft().synchronize()


@contextmanager
def _float32_precision(*, tf32: bool) -> Iterator[None]:
    """Switch TF32 on or off for all products. By default, cuDNN uses it unasked."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading `allow_tf32` fails once anyone has set `fp32_precision`.
    if hasattr(torch.backends, "fp32_precision"):
        backends = [matmul, cudnn.conv, cudnn.rnn]
        option = "fp32_precision"
        value: str | bool = "tf32" if tf32 else "ieee"
    else:
        backends = [matmul, cudnn]
        option = "allow_tf32"
        value = tf32
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, option, getattr(backend, option))
            setattr(backend, option, value)
        yield


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # A plugin's operator that has no such kernel should not end the run.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@contextmanager
def _without_compiled_kernels() -> Iterator[None]:
    """Newer torch sends some operators to Triton, which needs a C compiler at run time."""
    with ExitStack() as stack:
        if native := getattr(torch.backends, "python_native", None):
            for language in native.available_dsls:
                stack.enter_context(getattr(native, language).disabled())
        yield


def _device_error(name: str) -> str | None:
    """Return why a device cannot compute and how to fix that, or None if it works."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _compute_on(torch.device(name))
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three.
        cause = _first_line(error)
        if not re.fullmatch(r"cuda(:\d+)?", name):
            return f"{cause}."
        gpu = find_nvidia_gpu()
        fixes = (fix for symptom, fix in _FIXES.items() if symptom in cause.lower())
        return f"{cause}. {describe_software(gpu)} {next(fixes, _how_to_install(gpu))}"
    return None


def _compute_on(device: torch.device) -> None:
    """Run a matrix product and a convolution, since cuBLAS and cuDNN can fail separately."""
    ones = torch.ones(2, 2, 2, 2, device=device)
    torch.nn.functional.conv2d(ones @ ones, ones).sum().item()


def _how_to_install(gpu: NvidiaGpu | None) -> str:
    if gpu is None:
        return "Install NVIDIA's driver or give the container a GPU, or add --torch-device cpu."
    version = int(gpu.driver.partition(".")[0])
    wheel = next((name for oldest, name in _WHEELS.items() if version >= oldest), None)
    if wheel is None:
        return f"Update the NVIDIA driver to {max(_WHEELS)} or newer."
    if gpu.capability < _OLDEST_NEW_CARD:
        wheel = _OLD_CARD_WHEEL
    return (
        f"Install the torch for that GPU: {command_line([sys.executable])} -m pip "
        f'install --force-reinstall "{TORCH_REQUIREMENT}" '
        f"--index-url https://download.pytorch.org/whl/{wheel}"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
