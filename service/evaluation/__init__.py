"""Accuracy on labelled data: of a model's protocols side by side, or of one version against another."""

from cnnreg.service.evaluation.measuring import compare, evaluate
from cnnreg.service.evaluation.results import Comparison, Evaluation, Result

__all__ = ["Comparison", "Evaluation", "Result", "compare", "evaluate"]
