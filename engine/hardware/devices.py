"""Finding a device that torch can use, and what sets some devices apart."""

import logging
import os
import shutil

import torch

from engine.errors import ModelError, UnavailableError
from engine.hardware import may_tune_process

log = logging.getLogger("engine")

_BUILDS = "https://pytorch.org/get-started/locally"
_MPS_SPARE_BYTES = 1 << 30  # of freed memory that an idle engine keeps for its next pass


def find_device(name: str) -> torch.device:
    """The device of that name, ready to use. `auto` warns if it passes over an NVIDIA card."""
    if name == "auto":
        if _has_nvidia_card():
            try:
                return _cuda(None)
            except ModelError as error:
                log.warning("The model runs on the CPU, because %s. --device cpu hides this warning.", error)
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cuda", "mps", "cpu") or (number and not number.isdecimal()):
        raise ModelError(f"device must be auto, cuda, cuda:N, mps or cpu; got {name!r}")
    if kind == "cuda":
        try:
            return _cuda(int(number) if number else None)
        except ModelError as error:
            raise ModelError(f"the device {name} is not available: {error}") from error
    if int(number or 0) or (kind == "mps" and not torch.backends.mps.is_available()):
        raise ModelError(f"the device {name} is not available")
    if kind == "mps":
        _cap_mps()
    return torch.device(kind)


def before_ampere(device: torch.device) -> bool:
    """Whether it is a GPU such as the T4, which has no bf16, and whose tensor cores Triton does not use."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. Only CUDA has an exception class for that, so the message counts too."""
    signs = "out of memory", "can't allocate memory", "not enough memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)


def release_spare_memory(device: torch.device) -> None:
    """Empty torch's cache of freed MPS memory if it is large: every other program shares that memory."""
    if device.type == "mps":
        spare = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if spare > _MPS_SPARE_BYTES:
            torch.mps.empty_cache()


def _has_nvidia_card() -> bool:
    """A build of torch without CUDA counts no cards, but their driver comes with nvidia-smi."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.device_count() > 0 or (not hidden and shutil.which("nvidia-smi") is not None)


def _cuda(index: int | None) -> torch.device:
    """Start the driver and run a kernel, because torch also counts cards that it cannot use."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        raise ModelError(f"{build} is built without CUDA; install a CUDA build from {_BUILDS}")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "forked subprocess" in str(error):  # the card is sound, so `auto` must not pass over it
            raise UnavailableError(
                "CUDA cannot be used in a process that was forked from one that had used it. Start the child "
                'with multiprocessing.get_context("spawn"), or share one engine between threads'
            ) from error
        raise ModelError(
            f"{build} needs an NVIDIA driver for CUDA {torch.version.cuda}, and says: "
            f"{_first_sentence(error)}. Update the driver, or install a build for its CUDA from {_BUILDS}"
        ) from error
    if (index or 0) >= (count := torch.cuda.device_count()):
        raise ModelError(f"torch sees {count} CUDA {'GPU' if count == 1 else 'GPUs'}")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    card = torch.cuda.get_device_properties(device)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise ModelError(f"the {card.name} cannot be used: {_first_sentence(error)}") from error
        raise ModelError(
            f"the {card.name} is sm_{card.major}{card.minor}, and {build} is built for "
            f"{', '.join(torch.cuda.get_arch_list())}; install a build for this card from {_BUILDS}"
        ) from error
    return device


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0]


def _cap_mps() -> None:
    """Cap torch at the memory that Metal recommends. It would take 1.7 times that, and swap."""
    if may_tune_process() and "PYTORCH_MPS_HIGH_WATERMARK_RATIO" not in os.environ:
        # Past this share torch frees its cache and takes smaller heaps. It has no setter: the allocator
        # reads the variable when it starts.
        os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.8")
        torch.mps.set_per_process_memory_fraction(1.0)
