"""Accuracy on labelled data: of a model's protocols side by side, or of one version against another."""

from cnnreg.service.evaluation.gate import Comparison, compare
from cnnreg.service.evaluation.measuring import Evaluation, Result, evaluate

__all__ = ["Comparison", "Evaluation", "Result", "compare", "evaluate"]
