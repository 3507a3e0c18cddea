"""The tensors that a graph takes and gives."""

from typing import Literal

import msgspec

from cnnreg.registry.manifest import ORIGINAL, Manifest

FREE = -1


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    dtype: str  # as NumPy spells it
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name[:200]!r} as {datatype(self.dtype)} {list(self.shape)}"


class Signature(msgspec.Struct, frozen=True, kw_only=True):
    """A request brings one of the inputs. The fields are those of an imported manifest's details."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    output: str  # the one that holds the classes' scores
    layout: Literal["nchw", "nhwc"] = "nhwc"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"

    @property
    def has_batch_axis(self) -> bool:
        return all(tensor.shape[:1] == (FREE,) for tensor in self.inputs + self.outputs)


def own_signature(manifest: Manifest) -> Signature | None:
    """That of the graph that a version was imported from."""
    return msgspec.convert(manifest.details["import"], Signature) if ORIGINAL in manifest.files else None


def datatype(dtype: str) -> str:
    """Open Inference's name for a NumPy dtype."""
    return "BYTES" if dtype == "object" else dtype.replace("float", "fp").upper()
