"""Running a graph on the CPU, to learn about it or to check it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from cnnreg.errors import CnnregError, InputError
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session


class GraphError(InputError):
    """A graph that ONNX Runtime can't load or run."""


class CpuSession:
    """A graph on every core, whose failures are the user's to hear of."""

    def __init__(self, model: Path | bytes, options: Any = None) -> None:
        try:
            self._session = open_session(model, CPU_PROVIDER, {}, 0, keep_memory=True, options=options)
        except CnnregError as error:
            raise _failure("load", error.__cause__ or error) from None
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
        """The outputs named, or else all."""
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:
            raise _failure("run", error) from None


def exposing(model: onnx.ModelProto, tensors: Iterable[str]) -> CpuSession:
    """The model, loaded with these inner tensors among its outputs."""
    outputs, count = model.graph.output, len(model.graph.output)
    hidden = sorted(set(tensors) - {output.name for output in outputs})
    outputs.extend(map(onnx.helper.make_empty_tensor_value_info, hidden))
    serialized = model.SerializeToString()
    del outputs[count:]
    return CpuSession(serialized)


def _failure(action: str, error: BaseException) -> GraphError:
    cause = "".join(filter(str.isprintable, " ".join(str(error).split())))
    return GraphError(f"ONNX Runtime can't {action} the model: {cause}")
