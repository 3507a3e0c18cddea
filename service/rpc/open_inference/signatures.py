"""The tensors that a version takes and gives, and how the protocol describes them."""

from cnnreg.limits import MAX_REQUEST_IMAGES
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.registry.manifest import Manifest
from cnnreg.service.inference.signatures import FREE, Signature, TensorSpec, datatype

IMAGE, PIXELS = "image", "pixels"
PROBABILITIES, FEATURES, UNFAMILIAR, ERROR = OUTPUTS = "probabilities", "features", "unfamiliar", "error"
PLATFORM = "onnxruntime_onnx"


def usual_output(manifest: Manifest) -> str:
    return PROBABILITIES if manifest.labels else FEATURES


def common_signature(manifest: Manifest, *, pixels_only: bool = False) -> Signature:
    """What every version answers to. It lists only the usual output, as tools ask for all that is listed."""
    pixels = TensorSpec(PIXELS, "uint8", (FREE, *manifest.preprocessing.crop_size, 3))
    output = usual_output(manifest)
    return Signature(
        inputs=(pixels,) if pixels_only else (TensorSpec(IMAGE, "object", (FREE, 1)), pixels),
        outputs=(TensorSpec(output, "float32", (FREE, len(manifest.labels) or FREE)),),
        output=output,
    )


def metadata(name: str, versions: list[str], signature: Signature) -> pb.ModelMetadataResponse:
    inputs, outputs = (
        [
            pb.TensorMetadata(name=each.name, datatype=datatype(each.dtype), shape=each.shape)
            for each in tensors
        ]
        for tensors in (signature.inputs, signature.outputs)
    )
    return pb.ModelMetadataResponse(
        name=name, versions=versions, platform=PLATFORM, inputs=inputs, outputs=outputs
    )


def config(name: str, signature: Signature) -> pb.ModelConfig:
    config = pb.ModelConfig(name=name, platform=PLATFORM)
    if batched := signature.has_batch_axis:
        config.max_batch_size = MAX_REQUEST_IMAGES
        config.dynamic_batching.SetInParent()
    for tensor in signature.inputs:
        config.input.add(
            name=tensor.name,
            data_type=_data_type(tensor),
            format=f"FORMAT_{signature.layout.upper()}" if len(tensor.shape) == 4 else "FORMAT_NONE",
            dims=tensor.shape[batched:],
            optional=len(signature.inputs) > 1,
        )
    for tensor in signature.outputs:
        config.output.add(name=tensor.name, data_type=_data_type(tensor), dims=tensor.shape[batched:])
    return config


def _data_type(tensor: TensorSpec) -> str:
    name = "TYPE_" + datatype(tensor.dtype).replace("BYTES", "STRING")
    return name if name in pb.DataType.keys() else "TYPE_INVALID"  # noqa: SIM118
