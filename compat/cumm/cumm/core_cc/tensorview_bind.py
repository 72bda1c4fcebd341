"""What a pickled layer of spconv 2.x holds as its `act_type`."""

from spconv import core


class Activation:
    """Stands in while a pickle is read, since an `Enum` cannot be made first and given its value later.

    A layer exchanges it for the member of `cumm.tensorview.gemm.Activation`.
    """

    def __setstate__(self, value: int) -> None:
        self.value = value
        self.name = core.Activation(value).name
