"""Enumerations that layers take as arguments."""

from enum import Enum

__all__ = ["Activation", "AlgoHint", "ConvAlgo"]


class ConvAlgo(Enum):
    """The dataflow. `GatherScatter` is gather, GEMM, scatter-add. Upstream's three values all take the fastest path.

    Programs pass `Native` to escape upstream's tuner, so it only chooses the class of the layer's `indice_dict` entry.
    """

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
    GatherScatter = 3

    # The names that spconv 1.x gives to the same values.
    Batch = 1
    BatchGemmGather = 2

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[int]]:
        return ConvAlgo, (self.value,)  # early releases of Python 3.11 use getattr, which torch.load refuses


class AlgoHint(Enum):
    """Kept for code that imports it. Nothing here takes a hint."""

    NoHint = 0
    Forward = 1
    BackwardInput = 2
    BackwardWeight = 4


class Activation(Enum):
    """A convolution's `act_type`. Members of another enumeration with the same names work too."""

    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3

    # So that they compare with the members of a real cumm's enumeration.
    def __eq__(self, other: object) -> bool:
        return type(other).__name__ == "Activation" and getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.value)

    def __int__(self) -> int:
        return int(self.value)
