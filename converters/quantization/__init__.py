"""Static INT8 copies of registered versions, for CPUs."""

from cnnreg.converters.quantization.run import QuantizationReport, quantize

__all__ = ["QuantizationReport", "quantize"]
