import onnx
import pytest

from cnnreg.converters.importing import Conventions, import_graph
from cnnreg.registry import Registry
from tests.support import LABELS


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "registry")


@pytest.fixture
def imported(registry, tmp_path):
    """Import a model, or a file."""

    def run(source, labels=LABELS, **conventions):
        if isinstance(source, onnx.ModelProto):
            onnx.save(source, source := tmp_path / "model.onnx")
        return import_graph(registry, source, "foreign", labels, Conventions(**conventions))

    return run
