"""Open Inference's REST form, under /v2: JSON to the protocol's messages, and their answers back."""

import base64
from itertools import chain
from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from msgspec import Struct
from starlette.responses import Response

from cnnreg.errors import UsageError, first_line
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.service.http import api
from cnnreg.service.http.endpoints import Call, Endpoint, json_response
from cnnreg.service.http.errors import TooLargeError
from cnnreg.service.inference.signatures import datatype
from cnnreg.service.rpc.open_inference import tensors
from cnnreg.service.rpc.open_inference.answers import Answer
from cnnreg.service.rpc.open_inference.service import Service

# With the binary extension: how much of the body is JSON. Raw tensors follow it.
JSON_LENGTH = "inference-header-content-length"
MAX_JSON_BYTES = 16 * 2**20  # parsed, it can take twenty times as much

Json = dict[str, Any]
Parameters = dict[str, bool | int | float | str]


class JsonTensor(Struct, omit_defaults=True):
    """Has either `data`, in which an input's BYTES are base64, or the parameter `binary_data_size`."""

    name: str
    datatype: str
    shape: list[int]
    parameters: Parameters = {}
    data: list[Any] | None = None


class RequestedOutput(Struct):
    name: str
    parameters: Parameters = {}


class InferRequest(Struct):
    inputs: list[JsonTensor]
    outputs: list[RequestedOutput] = []
    id: str = ""
    parameters: Parameters = {}


class InferResponse(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[JsonTensor]
    id: str = ""
    parameters: Parameters = {}


class LoadRequest(Struct):
    parameters: Json = {}


async def server_metadata(call: Call) -> Json:
    """Give the server's name, version and extensions."""
    metadata = await Service(call.gateway).ServerMetadata()
    metadata.extensions.append("binary_tensor_data")
    return _as_json(metadata)


async def server_live(_: Call) -> Json:
    """The same as /health/live."""
    return {"live": True}


async def server_ready(call: Call) -> Json:
    """The same as /health/ready."""
    await api.ready(call)
    return {"ready": True}


async def model_ready(call: Call) -> Response:
    """Load the model, and answer 400 if it can't be."""
    ready = (await Service(call.gateway).ModelReady(_model(call))).ready
    return json_response({"name": call.path["name"], "ready": ready}, 200 if ready else 400)


async def model_metadata(call: Call) -> Json:
    """Give a model's versions, inputs and outputs."""
    return _as_json(await Service(call.gateway).ModelMetadata(_model(call)))


async def model_config(call: Call) -> Json:
    """Give a model's configuration, as Triton would."""
    return _as_json((await Service(call.gateway).ModelConfig(_model(call))).config)


async def repository_index(call: Call) -> list[Json]:
    """List the versions that this server answers for."""
    return list(map(_as_json, (await Service(call.gateway).RepositoryIndex()).models))


async def load_model(call: Call) -> Json:
    """Load a model now, rather than on its first call."""
    parameters = _decode(await call.body() or b"{}", LoadRequest).parameters
    request = pb.RepositoryModelLoadRequest(
        model_name=call.path["name"], parameters=dict.fromkeys(parameters, pb.ModelRepositoryParameter())
    )
    return _as_json(await Service(call.gateway).RepositoryModelLoad(request))


async def infer(call: Call) -> Response:
    """Run a model on one input. Raw tensors may follow the JSON, by the binary tensor data extension."""
    request, raw = _split(await call.body(), call.headers.get(JSON_LENGTH.encode()))
    try:
        message = _as_message(request, raw, _model(call))
    except (TypeError, ValueError) as error:
        raise UsageError(f"a value doesn't suit its datatype or field: {first_line(error)}") from error
    del raw  # the message has a copy
    return _response(request, await Service(call.gateway).infer(message, None))


def _model(call: Call) -> pb.ModelRequest:
    return pb.ModelRequest(name=call.path["name"], version=call.path.get("version", ""))


def _split(body: bytes, json_length: bytes | None) -> tuple[InferRequest, memoryview]:
    """The request's JSON, and the raw tensors after it."""
    if json_length and not (
        json_length.isdigit() and len(json_length) < 10 and int(json_length) <= len(body)
    ):
        raise UsageError("Inference-Header-Content-Length must be the number of bytes of JSON in the body")
    length, view = int(json_length or len(body)), memoryview(body)
    return _decode(view[:length], InferRequest), view[length:]


def _decode[Request](text: bytes | memoryview, kind: type[Request]) -> Request:
    if len(text) > MAX_JSON_BYTES:
        raise TooLargeError(f"a request takes {MAX_JSON_BYTES // 2**20} MiB of JSON; send binary tensors")
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not an Open Inference request: {error}") from error


def _as_message(request: InferRequest, raw: memoryview, model: pb.ModelRequest) -> pb.ModelInferRequest:
    message = pb.ModelInferRequest(model_name=model.name, model_version=model.version)
    tensors.set_parameters(message.parameters, request.parameters)
    for output in request.outputs:
        tensors.set_parameters(message.outputs.add(name=output.name).parameters, output.parameters)
    for given in request.inputs:
        tensor = message.inputs.add(name=given.name, datatype=given.datatype, shape=given.shape)
        if given.data is not None:
            _fill(tensor, given.data)
        elif isinstance(size := given.parameters.get("binary_data_size"), int) and 0 <= size <= len(raw):
            message.raw_input_contents.append(bytes(raw[:size]))
            raw = raw[size:]
        else:
            raise UsageError(f"the input {given.name[:200]!r} needs data, or a binary_data_size that fits")
    if raw:
        raise UsageError(f"{len(raw):,} bytes of the body belong to no input")
    return message


def _fill(tensor: pb.InferTensor, data: list[Any]) -> None:
    """Copy JSON's elements, flat or nested, to the tensor's typed contents."""
    _, field = tensors.input_type(tensor.datatype)
    if not field:
        raise UsageError(f"{tensor.datatype} has no JSON form; send it as a binary tensor")
    while data and isinstance(data[0], list):
        data = list(chain.from_iterable(data))
    if tensor.datatype == "BYTES":
        try:
            data = [base64.b64decode("".join(str.split(each)), validate=True) for each in data]
        except ValueError as error:
            raise UsageError("in JSON, each BYTES element is a file in base64") from error
    getattr(tensor.contents, field).extend(data)


def _response(request: InferRequest, answer: Answer) -> Response:
    usually_binary = request.parameters.get("binary_data_output", False)
    binary = {output.name: output.parameters.get("binary_data", usually_binary) for output in request.outputs}
    outputs, raws = list[JsonTensor](), list[bytes]()
    for name, values in answer.outputs.items():
        outputs.append(output := JsonTensor(name, datatype(values.dtype.name), list(values.shape)))
        if binary.get(name, usually_binary):
            raws.append(raw := tensors.pack(name, values)[1])
            output.parameters = {"binary_data_size": len(raw)}
        else:
            output.data = values.ravel().tolist()
    response = InferResponse(answer.model, answer.version, outputs, request.id, {**answer.parameters})
    if not raws:
        return json_response(response)
    text = msgspec.json.encode(response)
    return Response(b"".join([text, *raws]), 200, {JSON_LENGTH: str(len(text))}, "application/octet-stream")


def _as_json(message: Message) -> Json:
    """A message as Triton writes it in JSON. Protobuf's own form puts 64-bit numbers in quotes."""

    def plain(field: FieldDescriptor, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return _as_json(value) if field.message_type else value

    fields: Any = message.DESCRIPTOR.fields
    values = {each: getattr(message, each.name) for each in fields}
    return {
        field.name: [plain(field, each) for each in value] if field.is_repeated else plain(field, value)
        for field, value in values.items()
        if not field.has_presence or message.HasField(field.name)
    }


# A name may end in /pixels, so longer paths come first.
_MODELS = ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}")
ENDPOINTS = (
    *(
        Endpoint("POST", f"{at}/infer", "ModelInfer", infer, InferResponse, body=InferRequest)
        for at in _MODELS
    ),
    *(Endpoint("GET", f"{at}/ready", "ModelReady", model_ready, Json) for at in _MODELS),
    *(Endpoint("GET", f"{at}/config", "ModelConfig", model_config, Json) for at in _MODELS),
    *(Endpoint("GET", at, "ModelMetadata", model_metadata, Json) for at in _MODELS),
    Endpoint("GET", "/v2", "ServerMetadata", server_metadata, Json),
    Endpoint("GET", "/v2/health/live", "ServerLive", server_live, Json, access="probe"),
    Endpoint("GET", "/v2/health/ready", "ServerReady", server_ready, Json, access="probe"),
    Endpoint("POST", "/v2/repository/index", "RepositoryIndex", repository_index, list[Json]),
    Endpoint("POST", "/v2/repository/models/{name:path}/load", "RepositoryModelLoad", load_model, Json),
)
