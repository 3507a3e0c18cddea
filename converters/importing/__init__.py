"""Registering models made elsewhere: by timm or Transformers, as ONNX files, or by `pull`."""

from cnnreg.converters.importing.conventions import Conventions
from cnnreg.converters.importing.foreign import import_graph
from cnnreg.converters.importing.hub import import_repository
from cnnreg.converters.importing.pulled import import_folder

__all__ = ["Conventions", "import_folder", "import_graph", "import_repository"]
