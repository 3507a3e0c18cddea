"""The classic CNNs as an image-classification service."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# ONNX Runtime reports usage to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "AsyncClient",
    "BoxRecord",
    "Classifier",
    "Client",
    "CnnregError",
    "Embedder",
    "Embedding",
    "Locator",
    "Record",
    "Registry",
]

if TYPE_CHECKING:
    from cnnreg.client import AsyncClient, Client
    from cnnreg.errors import CnnregError
    from cnnreg.records import BoxRecord, Embedding, Record
    from cnnreg.registry import Registry
    from cnnreg.service.classifier import Classifier, Embedder
    from cnnreg.service.locating.locator import Locator
else:
    _HOMES = {
        "AsyncClient": "client",
        "BoxRecord": "records",
        "Classifier": "service.classifier",
        "Client": "client",
        "CnnregError": "errors",
        "Embedder": "service.classifier",
        "Embedding": "records",
        "Locator": "service.locating.locator",
        "Record": "records",
        "Registry": "registry",
    }

    def __getattr__(name):
        # On first use, so that the command line and the client import only what they need.
        if name not in _HOMES:
            raise AttributeError(f"module 'cnnreg' has no attribute {name!r}")
        return getattr(import_module(f"cnnreg.{_HOMES[name]}"), name)
