"""Fitting the thresholds of a version's adaptive protocols to its own images. It needs no labels."""

from cnnreg.service.tuning.run import Choice, ProtocolMeasurement, Tuning, tune

__all__ = ["Choice", "ProtocolMeasurement", "Tuning", "tune"]
