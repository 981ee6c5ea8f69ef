"""Linear layers with weights in 4 or 8 bits."""

from warploom.quant._layer import QuantizedLinear
from warploom.quant._model import Report, quantize_

__all__ = ["QuantizedLinear", "Report", "quantize_"]
