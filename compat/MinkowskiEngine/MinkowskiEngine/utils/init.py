"""Initial weights."""

from __future__ import annotations

from torch import Tensor, nn


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """PyTorch's, for a kernel [taps, in, out]. A matrix is read as PyTorch reads it: its fan_in is its second size."""
    if tensor.dim() not in (2, 3):
        raise ValueError(f"expected a kernel [taps, in, out] or a matrix, got {list(tensor.shape)}")
    # Drawn in the kernel's own order, so that a seed gives the weights that it gave before.
    like = tensor if tensor.dim() == 2 else tensor.permute(2, 1, 0)
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be fan_in or fan_out, not {mode!r}")
    fan = like[0].numel() if mode.lower() == "fan_in" else like[:, 0].numel()
    return nn.init.normal_(tensor, 0, nn.init.calculate_gain(nonlinearity, a) / fan**0.5)  # type: ignore[arg-type]
