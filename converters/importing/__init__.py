"""Registering models made elsewhere: an ONNX classifier, or a folder that `pull` wrote."""

from cnnreg.converters.importing.conventions import Conventions
from cnnreg.converters.importing.foreign import import_graph
from cnnreg.converters.importing.pulled import import_folder

__all__ = ["Conventions", "import_folder", "import_graph"]
