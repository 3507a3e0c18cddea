"""Reading an ONNX file that we didn't write, so that it needs no other file and no foreign code."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from cnnreg.errors import InputError, listing

# Per-channel quantization, and today's meaning of Softmax, begin here.
OPSET = 13
_STANDARD_DOMAINS = ("", "ai.onnx")
_IR_OF_OPSET = 7


def load_graph(path: Path, *, external_data: bool = True) -> onnx.ModelProto:
    """The model with its external data inlined."""
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise InputError(
            f"{path} is not an ONNX model, or is cut short; for torch weights, give their timm or "
            "Transformers folder, or use `cnnreg export NETWORK --weights`"
        )
    parts = list(_parts(model))
    functions = {(function.domain, function.name) for function in model.functions}
    operators = {(part.domain, part.op_type) for part in parts if isinstance(part, onnx.NodeProto)}
    if custom := sorted(
        f"{domain}.{name}" for domain, name in operators - functions if domain not in _STANDARD_DOMAINS
    ):
        raise InputError(
            f"{path} uses custom operators ({listing(map(repr, custom), 5)}): export it without them"
        )
    external = [part for part in parts if isinstance(part, onnx.TensorProto) and uses_external_data(part)]
    if external and not external_data:
        raise InputError(f"{path} keeps data in another file, which no registered graph does")
    _inline(external, path)
    return model


def modernize(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same computation without local functions, in `OPSET` or later."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), OPSET)
    if opset >= OPSET:
        return model
    try:
        # The converter infers shapes only as it starts, and can't before opset 6. Later steps need them.
        for target in (6, OPSET) if opset < 6 else (OPSET,):
            model = onnx.version_converter.convert_version(model, target)
    except Exception as error:  # its C++ raises several kinds
        cause = str(error).strip().splitlines()[0].rpartition("failed: ")[2]
        raise InputError(f"opset {opset} can't be upgraded ({cause}): export the model again") from None
    model.ir_version = max(model.ir_version, _IR_OF_OPSET)
    return model


def _parts(message: Message) -> Iterator[Message]:
    """Every message within, however deep: tensors and nodes also hide in subgraphs and attributes."""
    yield message
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _parts(part)


def _inline(tensors: list[onnx.TensorProto], path: Path) -> None:
    folder, size = path.parent.resolve(), path.stat().st_size
    try:
        for tensor in tensors:
            where = ExternalDataInfo(tensor)
            file = folder / where.location
            if not file.resolve().is_relative_to(folder):
                raise InputError(
                    f"{path} keeps its weights outside its own folder, in {where.location!r}: "
                    "save it again with its weights in a plain file beside it"
                )
            if not file.is_file():
                raise InputError(f"{path} keeps its weights in {where.location!r}: put that file beside it")
            size += where.length or file.stat().st_size
            _check_size(path, size)
            load_external_data_for_tensor(tensor, str(folder))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"the weights of {path} can't be read: {str(error)!r}") from None


def _check_size(path: Path, size: int) -> None:
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(f"{path} is over the limit of 2 GiB, weights included")
