"""Static INT8 copies of registered versions, for CPUs."""

from cnnreg.converters.quantization.run import Report, quantize

__all__ = ["Report", "quantize"]
