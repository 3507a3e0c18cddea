"""The front end's half of the `cnnreg.v1` calls."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import grpc
from msgspec.structs import asdict

from cnnreg import wire
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos import classifier_pb2_grpc
from cnnreg.service.locating.locator import Selection
from cnnreg.service.rpc import answers, locating
from cnnreg.service.rpc.gateway import Context, Gateway, check_image_count, in_order, reported
from cnnreg.service.rpc.worker import Classifying

NAME = pb.DESCRIPTOR.services_by_name["Classifier"].full_name
DEFAULT_TOP = 5


def add_to(server: grpc.aio.Server, gateway: Gateway) -> None:
    classifier_pb2_grpc.add_ClassifierServicer_to_server(_Classifier(gateway), server)


class _Classifier(classifier_pb2_grpc.ClassifierServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._ask, self._attempt = gateway.ask, gateway.refusals.attempt

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        async with reported(context, "Classify"):
            return await self._classify(context, request)

    async def ClassifyStream(
        self, request_iterator: AsyncIterator[pb.ClassifyRequest], context: Context
    ) -> AsyncIterator[pb.ClassifyResponse]:
        responses = in_order(request_iterator, partial(self._classify, context))
        async with reported(context, "ClassifyStream"), aclosing(responses):
            async for response in responses:
                yield response

    async def ScoreMap(self, request: pb.ScoreMapRequest, context: Context) -> pb.ScoreMapResponse:
        async with reported(context, "ScoreMap"):
            image = request.image
            score_map = await self._ask(answers.score_map, len(image))(
                request.model, image, request.scale or None, request.top, context.time_remaining()
            )
            return wire.pack_score_map(score_map)

    async def Locate(self, request: pb.LocateRequest, context: Context) -> pb.LocateResponse:
        async with reported(context, "Locate"):
            check_image_count(len(request.images))
            images, threshold = (
                list(request.images),
                request.threshold if request.HasField("threshold") else None,
            )
            selection = Selection(request.top or None, threshold).checked()
            records = await self._ask(locating.locate, sum(map(len, images)))(
                request.model, tuple(request.scales), images, selection, context.time_remaining()
            )
            return pb.LocateResponse(results=map(wire.pack_box_record, records))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with reported(context, "ListModels"):
            models = await self._ask(answers.list_models)()
            return pb.ListModelsResponse(models=[pb.ModelSummary(**asdict(model)) for model in models])

    async def DescribeModel(
        self, request: pb.DescribeModelRequest, context: Context
    ) -> pb.DescribeModelResponse:
        async with reported(context, "DescribeModel"):
            return pb.DescribeModelResponse(**asdict(await self._ask(answers.describe)(request.model)))

    async def _classify(self, context: Context, request: pb.ClassifyRequest) -> pb.ClassifyResponse:
        check_image_count(len(request.images))
        use, seconds_left = Classifying(request.tta or None, tuple(request.scales)), context.time_remaining()
        with self._attempt((request.model, use, len(request.images)), seconds_left):
            images = list(request.images)
            records = await self._ask(answers.classify, sum(map(len, images)))(
                request.model, use, images, request.top or DEFAULT_TOP, seconds_left
            )
        return pb.ClassifyResponse(results=map(wire.pack_record, records))
