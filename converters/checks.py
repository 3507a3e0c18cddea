"""Holds a written graph to what torch computes, before anything is registered."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from cnnreg.converters.networks import Network
from cnnreg.errors import CnnregError, InputError
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session

Outputs = Mapping[str, Tensor]
Reference = Callable[[Network, Tensor], Outputs]

TOLERANCE = 1e-4  # of an output's largest value
ROUNDING_MARGIN = 20


class Check:
    """One graph, opened as the service opens it on a CPU."""

    def __init__(self, path: Path, network: Network) -> None:
        self._name, self._network = path.name, network
        self._session = open_session(path, CPU_PROVIDER, {}, torch.get_num_threads())

    def against(self, reference: Reference, count: int, height: int, width: int) -> None:
        """Raise unless the graph gives each of `reference`'s outputs that it has."""
        pixels = _test_pixels(count, height, width)
        images = pixels.permute(0, 3, 1, 2).contiguous() / 255
        expected = reference(self._network, images)
        names = [output.name for output in self._session.get_outputs() if output.name in expected]
        for name, array in zip(names, self._session.run(names, {"pixels": pixels.numpy()}), strict=True):
            if not expected[name].isfinite().all():
                raise InputError(f"these weights give {name} that are not finite, so nothing was registered")
            error = _error(torch.from_numpy(array), expected[name])
            if error <= TOLERANCE:
                continue
            # A very deep plain network amplifies rounding, so that torch too strays from the exact answer.
            exact = reference(copy.deepcopy(self._network).double(), images.double())[name]
            if not error <= ROUNDING_MARGIN * _error(expected[name], exact):
                raise CnnregError(
                    f"{self._name} differs from torch in its {name} at {width}×{height}, by {error:.1e} of "
                    "the largest value, so nothing was registered; please report this"
                )


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def _test_pixels(count: int, height: int, width: int) -> Tensor:
    """Smooth colours with some grain: nearer to a photo than noise is."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, 3, 6, 6, generator=generator)
    smooth = functional.interpolate(coarse, (height, width), mode="bilinear")
    grain = torch.rand(smooth.shape, generator=generator)
    return (215 * smooth + 40 * grain).byte().permute(0, 2, 3, 1).contiguous()
