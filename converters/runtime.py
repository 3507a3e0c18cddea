"""Running a graph on the CPU, to learn about it or to check it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from cnnreg.errors import InputError

_FATAL_ONLY = 4


class GraphError(InputError):
    """A graph that ONNX Runtime can't load or run."""


class Graph:
    def __init__(self, model: Path | bytes, options: Any = None) -> None:
        options = options or onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # errors reach us as exceptions
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works in between
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:
            raise _failure("load", error) from None
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
        """The outputs named, or else all."""
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:
            raise _failure("run", error) from None


def exposing(model: onnx.ModelProto, tensors: Iterable[str]) -> Graph:
    """The model, loaded with these inner tensors among its outputs."""
    outputs, count = model.graph.output, len(model.graph.output)
    hidden = sorted(set(tensors) - {output.name for output in outputs})
    outputs.extend(map(onnx.helper.make_empty_tensor_value_info, hidden))
    serialized = model.SerializeToString()
    del outputs[count:]
    return Graph(serialized)


def _failure(action: str, error: Exception) -> GraphError:
    cause = "".join(filter(str.isprintable, " ".join(str(error).split())))
    return GraphError(f"ONNX Runtime can't {action} the model: {cause}")
