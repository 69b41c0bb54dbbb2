"""Which devices are present, and which one a name such as "cuda" means."""

from typing import TYPE_CHECKING

from torchhw.errors import InputError

if TYPE_CHECKING:
    import torch

_WITHOUT_FLOAT64 = ("mps",)


def present_devices() -> list[str]:
    """The CPU, then each accelerator that the models can train on."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type in _WITHOUT_FLOAT64:
        return ["cpu"]
    count = torch.get_device_module(accelerator).device_count()
    return ["cpu", *(f"{accelerator.type}:{index}" for index in range(count))]


def resolve_device(device: "str | torch.device") -> "torch.device":
    """The named device, if the models can train on it. Plain `cuda` is torch's current GPU."""
    import torch

    name = str(device).lower()
    kind = name.partition(":")[0]
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if kind in _WITHOUT_FLOAT64:
        raise InputError(f"device {str(device)!r} has no float64, in which the models sum; use cpu")
    present = present_devices()
    if f"{name}:0" in present:
        name = f"{kind}:{torch.get_device_module(kind).current_device()}"
    if name not in present:
        raise InputError(f"device {str(device)!r} is not available; present: {', '.join(present)}")
    return torch.device(name)
