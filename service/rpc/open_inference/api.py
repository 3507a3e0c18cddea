"""The Open Inference service: its messages to questions, and answers back."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import cache, partial
from importlib.metadata import version as installed_version
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

from cnnreg.errors import CnnregError, UsageError
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.registry.references import check_name
from cnnreg.service.inference.signatures import Signature
from cnnreg.service.requests import metrics
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.scales import parse_scales
from cnnreg.service.rpc.calls import Context, Reported, in_order
from cnnreg.service.rpc.open_inference import answers, signatures, tensors
from cnnreg.service.rpc.open_inference.answers import Answer, Question
from cnnreg.service.rpc.open_inference.signatures import IMAGE, PIXELS

log = logging.getLogger(__name__)

_PACKAGE = "inference"
_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
NAME = f"{_PACKAGE}.{_SERVICE.name}"
EXTENSIONS = ("classification", "model_configuration", "model_repository", "parameters")
# After a model's name. image_client.py needs one listed input, and perf_analyzer can send only listed ones.
_PIXELS_ONLY = f"/{PIXELS}"
_BOTH_INPUTS = f"a request had both inputs, so {IMAGE!r} was ignored; send only one"


def add_to(server: grpc.aio.Server, gateway: Gateway) -> None:
    """By hand, since the generated code would use our package's name."""
    service, handlers = _Service(gateway), dict[str, Any]()
    for method in _SERVICE.methods:
        answer = getattr(service, method.name)
        codecs: Any = (
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        if method.client_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(answer, *codecs)
        else:
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(_reporting(answer), *codecs)
    server.add_registered_method_handlers(NAME, handlers)


def public_file() -> FileDescriptorProto:
    """The service under its real name, for reflection. Keep it out of the default descriptor pool."""
    file = FileDescriptorProto(
        name=f"{_PACKAGE}.proto", package=_PACKAGE, dependency=[pb.DESCRIPTOR.name], syntax="proto3"
    )
    _SERVICE.CopyToProto(file.service.add())
    return file


def _reporting(answer: Callable[[Any, Context], Awaitable[Any]]) -> Callable[[Any, Context], Awaitable[Any]]:
    async def handle(request: Any, context: Context) -> Any:
        async with Reported(context, answer.__name__):
            return await answer(request, context)

    return handle


class _Service:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def ServerLive(self, *_: object) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, *_: object) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._gateway.ready)

    async def ServerMetadata(self, *_: object) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="cnnreg", version=installed_version("cnnreg"), extensions=EXTENSIONS
        )

    async def ModelReady(self, request: pb.ModelRequest, _: Context) -> pb.ModelReadyResponse:
        try:
            await answers.load(self._gateway, _reference(request.name, request.version))
        except CnnregError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ModelMetadata(self, request: pb.ModelRequest, _: Context) -> pb.ModelMetadataResponse:
        versions, signature = await self._describe(request)
        # The name as it was given, alias and all: perf_analyzer sends its requests to this one.
        return signatures.metadata(request.name, versions, signature)

    async def ModelConfig(self, request: pb.ModelRequest, _: Context) -> pb.ModelConfigResponse:
        _versions, signature = await self._describe(request)
        return pb.ModelConfigResponse(config=signatures.config(request.name, signature))

    async def RepositoryIndex(self, *_: object) -> pb.RepositoryIndexResponse:
        index = pb.RepositoryIndexResponse()
        for summary in await self._gateway.models():
            name, _colon, number = summary.model.partition(":")
            index.models.add(name=name, version=number, state="READY")  # each loads on demand
        return index

    async def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, _: Context
    ) -> pb.RepositoryModelLoadResponse:
        if request.parameters:
            raise UsageError("a load takes no configuration or files; register a model with `cnnreg import`")
        await answers.load(self._gateway, _reference(request.model_name, ""))
        return pb.RepositoryModelLoadResponse()

    async def ModelInfer(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        response = _response(request.id, await answers.infer(self._gateway, _question(request, context)))
        if len(request.inputs) > 1:
            response.parameters["warning"].string_param = _BOTH_INPUTS
            _warn_once(_BOTH_INPUTS)
        return response

    async def ModelStreamInfer(
        self, requests: AsyncIterator[pb.ModelInferRequest], context: Context
    ) -> AsyncIterator[pb.ModelStreamInferResponse]:
        responses = in_order(requests, partial(self._infer_on_stream, context))
        async with Reported(context, "ModelStreamInfer"), aclosing(responses):
            async for response in responses:
                response.infer_response.parameters["triton_final_response"].bool_param = True
                yield response

    async def _describe(self, request: pb.ModelRequest) -> tuple[list[str], Signature]:
        reference = _reference(request.name, request.version)
        return await answers.describe(self._gateway, reference, request.name.endswith(_PIXELS_ONLY))

    async def _infer_on_stream(
        self, context: Context, request: pb.ModelInferRequest
    ) -> pb.ModelStreamInferResponse:
        try:
            return pb.ModelStreamInferResponse(infer_response=await self.ModelInfer(request, context))
        except CnnregError as error:
            metrics.CALLS.labels("ModelStreamInfer", error.status).inc()
            return pb.ModelStreamInferResponse(
                error_message=str(error), infer_response=pb.ModelInferResponse(id=request.id)
            )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _reference(name: str, version: str) -> str:
    name = name.removesuffix(_PIXELS_ONLY)
    if not version:
        return name
    if any(mark in name for mark in ":@+"):
        raise UsageError(f"{name[:200]!r} settles its own version; leave the model version empty")
    check_name(version, of="version")
    return f"{name}:{version}" if version.isdecimal() else f"{name}@{version}"


def _question(request: pb.ModelInferRequest, context: Context) -> Question:
    tensor, raw = _input(request)
    return Question(
        reference=_reference(request.model_name, request.model_version),
        input=tensor.name,
        tensor=tensors.unpack(tensor, raw),
        outputs={output.name: _class_count(output) for output in request.outputs},
        tta=_text(request.parameters, "tta") or None,
        scales=parse_scales(_text(request.parameters, "scales")),
        seconds_left=context.time_remaining(),
    )


def _input(request: pb.ModelInferRequest) -> tuple[pb.InferTensor, bytes | None]:
    inputs, raw = request.inputs, request.raw_input_contents
    names = [tensor.name for tensor in inputs[:3]]
    # Without --input-data, perf_analyzer makes up both inputs, and only its pixels are an image.
    both = sorted(names) == [IMAGE, PIXELS] and inputs[0].shape[:1] == inputs[1].shape[:1]
    if len(inputs) != 1 and not both:
        raise UsageError(f"a request takes one input, such as {IMAGE!r} or {PIXELS!r}, not {len(inputs)}")
    if len(raw) not in (0, len(inputs)):
        raise UsageError(f"raw_input_contents has {len(raw)} entries; give one for each input")
    place = names.index(PIXELS) if both else 0
    return inputs[place], raw[place] if raw else None


def _parameter(parameters: Mapping[str, pb.InferParameter], name: str) -> object:
    kind = parameters[name].WhichOneof("parameter_choice") if name in parameters else None
    return getattr(parameters[name], kind) if kind else None


def _text(parameters: Mapping[str, pb.InferParameter], name: str) -> str:
    value = _parameter(parameters, name)
    return "" if value is None else str(value)


def _class_count(output: pb.InferRequestedOutput) -> int:
    count = _parameter(output.parameters, "classification") or 0
    if not isinstance(count, int) or count < 0:
        raise UsageError("the parameter classification is how many classes to report: a positive int64")
    return count


def _response(request_id: str, answer: Answer) -> pb.ModelInferResponse:
    response = pb.ModelInferResponse(id=request_id, model_name=answer.model, model_version=answer.version)
    if answer.tta:
        response.parameters["tta"].string_param = answer.tta
    if answer.untrained:
        response.parameters["untrained"].bool_param = True
    for name, values in answer.outputs.items():
        tensor, raw = tensors.pack(name, values)
        response.outputs.append(tensor)
        response.raw_output_contents.append(raw)
    return response
