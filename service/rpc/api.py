"""The `cnnreg.v1` service: its messages to operations, and their outcomes back.

A request holds its own copy of the images, so handlers delete it before they wait for the answers.
"""

from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from msgspec.structs import asdict

from cnnreg import wire
from cnnreg.errors import CnnregError
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos import classifier_pb2_grpc
from cnnreg.service.locating.model import Selection
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.operations import (
    DEFAULT_TOP,
    Classify,
    Embed,
    Locate,
    MapScores,
    ModelInfo,
    Operation,
)
from cnnreg.service.rpc.calls import Context, Reported, in_order

NAME = pb.DESCRIPTOR.services_by_name["Classifier"].full_name


def add_to(server: grpc.aio.Server, gateway: Gateway) -> None:
    classifier_pb2_grpc.add_ClassifierServicer_to_server(_Classifier(gateway), server)


class _Classifier(classifier_pb2_grpc.ClassifierServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        async with Reported(context, "Classify"):
            response = self._classify(context, request)
            del request
            return await response

    async def ClassifyStream(
        self, request_iterator: AsyncIterator[pb.ClassifyRequest], context: Context
    ) -> AsyncIterator[pb.ClassifyResponse]:
        responses = in_order(request_iterator, partial(self._classify, context))
        async with Reported(context, "ClassifyStream"), aclosing(responses):
            async for response in responses:
                yield response

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with Reported(context, "Embed"):
            answers = self._run(context, request, Embed(request.tta or None, tuple(request.scales)))
            del request
            return pb.EmbedResponse(
                results=[wire.pack_embedding(Embed.record("", *each)) for each in await answers]
            )

    async def ScoreMap(self, request: pb.ScoreMapRequest, context: Context) -> pb.ScoreMapResponse:
        async with Reported(context, "ScoreMap"):
            operation = MapScores(request.scale or None, request.top)
            answers = self._gateway.run(request.model, operation, [request.image], context.time_remaining())
            del request
            ((_, outcome),) = await answers
            if isinstance(outcome, CnnregError):
                raise outcome
            return wire.pack_score_map(outcome)

    async def Locate(self, request: pb.LocateRequest, context: Context) -> pb.LocateResponse:
        async with Reported(context, "Locate"):
            threshold = request.threshold if request.HasField("threshold") else None
            operation = Locate(tuple(request.scales), Selection(request.top or None, threshold).checked())
            answers = self._run(context, request, operation)
            del request
            return pb.LocateResponse(
                results=[wire.pack_box_record(Locate.record("", *each)) for each in await answers]
            )

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with Reported(context, "ListModels"):
            models = await self._gateway.models()
            return pb.ListModelsResponse(models=[pb.ModelSummary(**asdict(model)) for model in models])

    async def DescribeModel(
        self, request: pb.DescribeModelRequest, context: Context
    ) -> pb.DescribeModelResponse:
        async with Reported(context, "DescribeModel"):
            return pb.DescribeModelResponse(**asdict(await self._gateway.describe(request.model)))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with Reported(context, "Status"):
            return wire.pack_status(await self._gateway.status())

    async def _classify(self, context: Context, request: pb.ClassifyRequest) -> pb.ClassifyResponse:
        operation = Classify(request.tta or None, tuple(request.scales), request.top or DEFAULT_TOP)
        answers = self._run(context, request, operation)
        del request
        return pb.ClassifyResponse(
            results=[wire.pack_record(Classify.record("", *each)) for each in await answers]
        )

    def _run[Outcome](
        self,
        context: Context,
        request: pb.ClassifyRequest | pb.EmbedRequest | pb.LocateRequest,
        operation: Operation[Any, Outcome],
    ) -> Awaitable[list[tuple[ModelInfo, Outcome | CnnregError]]]:
        return self._gateway.run(request.model, operation, request.images[:], context.time_remaining())
