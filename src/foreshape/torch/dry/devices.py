"""The device that a dry tensor claims, and the one that PyTorch's C++ sees.

C++ sees a CPU, whose index stands for the claim: `cpu:1` for `cuda:0`, say. So the claim passes through
composite operators and autograd, and no code ever reaches for a driver.
"""

import threading
from functools import lru_cache
from typing import Any, Final

import torch

from foreshape.errors import UsageError
from foreshape.torch.devices import device_name

MAX_DEVICES: Final = 127  # C++ holds an index in one signed byte

_CLAIMS: Final[list[str | None]] = [None]  # by index; None is the CPU itself
_LOCK: Final = threading.Lock()


@lru_cache(256)
def stand_in(device: Any) -> torch.device:
    """For a device as code gives it: a torch.device, its text, the index of a GPU, or None for the CPU."""
    if not isinstance(device, torch.device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    if device.type == "cpu":
        return device if device.index else torch.device("cpu")
    with _LOCK:
        if device_name(device) not in _CLAIMS:
            if len(_CLAIMS) > MAX_DEVICES:
                raise UsageError(f"dry runs can tell {MAX_DEVICES} devices apart, and {device} is one more")
            _CLAIMS.append(device_name(device))
        return torch.device("cpu", _CLAIMS.index(device_name(device)))


@lru_cache(256)
def claimed(device: torch.device) -> torch.device:
    """Undo `stand_in`."""
    if device.type != "cpu" or not device.index:
        return device
    return torch.device(_CLAIMS[device.index] or "cpu")
