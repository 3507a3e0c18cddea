"""Open Inference's calls on its request messages, which both its gRPC and its REST form fill in."""

import logging
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version as installed_version

from cnnreg.errors import CnnregError, UsageError
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.registry.references import check_name
from cnnreg.service.inference.signatures import Signature
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.scales import parse_scales
from cnnreg.service.rpc.open_inference import answers, signatures, tensors
from cnnreg.service.rpc.open_inference.answers import Answer, Question
from cnnreg.service.rpc.open_inference.signatures import IMAGE, PIXELS

log = logging.getLogger(__name__)

EXTENSIONS = ("classification", "model_configuration", "model_repository", "parameters")
# After a model's name. image_client.py needs one listed input, and perf_analyzer can send only listed ones.
_PIXELS_ONLY = f"/{PIXELS}"
_BOTH_INPUTS = f"a request had both inputs, so {IMAGE!r} was ignored; send only one"


class Service:
    """Answers Open Inference's calls, in methods that have the protocol's names."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def ServerLive(self, _: object = None) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, _: object = None) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._gateway.ready)

    async def ServerMetadata(self, _: object = None) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="cnnreg", version=installed_version("cnnreg"), extensions=EXTENSIONS
        )

    async def ModelReady(self, request: pb.ModelRequest) -> pb.ModelReadyResponse:
        try:
            await answers.load(self._gateway, _reference(request.name, request.version))
        except CnnregError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ModelMetadata(self, request: pb.ModelRequest) -> pb.ModelMetadataResponse:
        versions, signature = await self._describe(request)
        # The name as it was given, alias and all: perf_analyzer sends its requests to this one.
        return signatures.metadata(request.name, versions, signature)

    async def ModelConfig(self, request: pb.ModelRequest) -> pb.ModelConfigResponse:
        _versions, signature = await self._describe(request)
        return pb.ModelConfigResponse(config=signatures.config(request.name, signature))

    async def RepositoryIndex(self, _: object = None) -> pb.RepositoryIndexResponse:
        index = pb.RepositoryIndexResponse()
        for summary in await self._gateway.models():
            name, _colon, number = summary.model.partition(":")
            index.models.add(name=name, version=number, state="READY")  # each loads on demand
        return index

    async def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest
    ) -> pb.RepositoryModelLoadResponse:
        if request.parameters:
            raise UsageError("a load takes no configuration or files; register a model with `cnnreg import`")
        await answers.load(self._gateway, _reference(request.model_name, ""))
        return pb.RepositoryModelLoadResponse()

    async def infer(self, request: pb.ModelInferRequest, seconds_left: float | None) -> Answer:
        answer = await answers.infer(self._gateway, _question(request, seconds_left))
        if len(request.inputs) > 1:
            answer.parameters["warning"] = _BOTH_INPUTS
            _warn_once(_BOTH_INPUTS)
        return answer

    async def _describe(self, request: pb.ModelRequest) -> tuple[list[str], Signature]:
        reference = _reference(request.name, request.version)
        return await answers.describe(self._gateway, reference, request.name.endswith(_PIXELS_ONLY))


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


def _question(request: pb.ModelInferRequest, seconds_left: float | None) -> Question:
    tensor, raw = _input(request)
    return Question(
        reference=_reference(request.model_name, request.model_version),
        input=tensor.name,
        tensor=tensors.unpack(tensor, raw),
        outputs={output.name: _class_count(output) for output in request.outputs},
        tta=_text(request.parameters, "tta") or None,
        scales=parse_scales(_text(request.parameters, "scales")),
        seconds_left=seconds_left,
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
