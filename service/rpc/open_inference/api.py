"""Open Inference's gRPC form."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

from cnnreg.errors import CnnregError
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.service.requests import metrics
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.rpc.calls import Context, Reported, in_order
from cnnreg.service.rpc.open_inference import tensors
from cnnreg.service.rpc.open_inference.service import Service

_PACKAGE = "inference"
_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
NAME = f"{_PACKAGE}.{_SERVICE.name}"


def add_to(server: grpc.aio.Server, gateway: Gateway) -> None:
    """Register each method by hand, since the generated code would use our package's name."""
    service, handlers = Service(gateway), dict[str, Any]()
    for method in _SERVICE.methods:
        codecs: Any = (
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        if method.client_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(partial(_stream, service), *codecs)
        else:
            answer = partial(_unary, service, method.name)
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(answer, *codecs)
    server.add_registered_method_handlers(NAME, handlers)


def public_file() -> FileDescriptorProto:
    """The service under its real name, for reflection. Keep it out of the default descriptor pool."""
    file = FileDescriptorProto(
        name=f"{_PACKAGE}.proto", package=_PACKAGE, dependency=[pb.DESCRIPTOR.name], syntax="proto3"
    )
    _SERVICE.CopyToProto(file.service.add())
    return file


async def _unary(service: Service, method: str, request: Any, context: Context) -> Any:
    async with Reported(context, method):
        if method == "ModelInfer":
            return await _infer(service, request, context)
        return await getattr(service, method)(request)


async def _stream(
    service: Service, requests: AsyncIterator[pb.ModelInferRequest], context: Context
) -> AsyncIterator[pb.ModelStreamInferResponse]:
    async def answer(request: pb.ModelInferRequest) -> pb.ModelStreamInferResponse:
        try:
            return pb.ModelStreamInferResponse(infer_response=await _infer(service, request, context))
        except CnnregError as error:
            metrics.CALLS.labels("ModelStreamInfer", error.status).inc()
            return pb.ModelStreamInferResponse(
                error_message=str(error), infer_response=pb.ModelInferResponse(id=request.id)
            )

    responses = in_order(requests, answer)
    async with Reported(context, "ModelStreamInfer"), aclosing(responses):
        async for response in responses:
            response.infer_response.parameters["triton_final_response"].bool_param = True
            yield response


async def _infer(service: Service, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
    answer = await service.infer(request, context.time_remaining())
    response = pb.ModelInferResponse(id=request.id, model_name=answer.model, model_version=answer.version)
    tensors.set_parameters(response.parameters, answer.parameters)
    for name, values in answer.outputs.items():
        tensor, raw = tensors.pack(name, values)
        response.outputs.append(tensor)
        response.raw_output_contents.append(raw)
    return response
