"""From arrays to labelled pictures. Nothing here runs a network."""

from cnnreg.explain.drawing.canvas import titled
from cnnreg.explain.drawing.overlays import occlusion, score_map
from cnnreg.explain.drawing.plots import Curves, curves, responses
from cnnreg.explain.drawing.sheets import UnitView, activations, evolution, filters, projections, top_nine

__all__ = [
    "Curves",
    "UnitView",
    "activations",
    "curves",
    "evolution",
    "filters",
    "occlusion",
    "projections",
    "responses",
    "score_map",
    "titled",
    "top_nine",
]
