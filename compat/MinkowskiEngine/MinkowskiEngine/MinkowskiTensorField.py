"""`TensorField`, under the path that programs import it from."""

from MinkowskiEngine.MinkowskiSparseTensor import TensorField

__all__ = ["TensorField"]
