"""The form that every network takes: preprocessing, then a plain sequence of layers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn

from cnnreg.converters.networks.layers import relu
from cnnreg.converters.networks.preprocessing import Normalize
from cnnreg.errors import UsageError


class Network(nn.Module):
    """Takes float RGB images in [0, 1], NCHW, and gives logits.

    Stages become attributes, so parameters have the keys of torchvision's checkpoints.
    `auxiliary` maps the name of an auxiliary head to the stage that it reads and its layers.
    """

    preprocess: Normalize
    hidden_names: tuple[str, ...] = ()  # of the layers that `add_hidden` made

    def __init__(
        self,
        stages: Mapping[str, nn.Module],
        auxiliary: Mapping[str, tuple[str, nn.Sequential]] | None = None,
    ) -> None:
        super().__init__()
        self._stages = tuple(stages)
        self._auxiliary: dict[str, str] = {}
        for name, stage in stages.items():
            self.add_module(name, stage)
        for name, (source, head) in (auxiliary or {}).items():
            self.add_module(name, head)
            self._auxiliary[source] = name

    def forward(self, images: Tensor) -> Tensor:
        x: Tensor = self.preprocess(images)
        for stage in self._stages:
            x = getattr(self, stage)(x)
        return x

    def with_auxiliary(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and those of each auxiliary head."""
        x, auxiliary = self.preprocess(images), []
        for stage in self._stages:
            x = getattr(self, stage)(x)
            if stage in self._auxiliary:
                auxiliary.append(getattr(self, self._auxiliary[stage])(x))
        return x, auxiliary

    def drop_auxiliary(self) -> None:
        while self._auxiliary:
            delattr(self, self._auxiliary.popitem()[1])

    def layers(self) -> dict[str, nn.Module]:
        """What follows preprocessing, in order and by name. Only residual and Inception blocks stay whole."""
        return dict(layer for stage in self._stages for layer in flatten(getattr(self, stage), stage))

    @property
    def output_name(self) -> str:
        """The name of the layer that has one output for each class."""
        return _last_weighted(self.layers())

    def split(self) -> tuple[nn.Sequential, nn.Sequential]:
        """Preprocessing and all layers before the output layer; and the rest. They share our weights.

        The first part gives the penultimate features: [N, F], but maps in NIN, which pools last.
        """
        layers = self.layers()
        cut, modules = list(layers).index(self.output_name), list(layers.values())
        return nn.Sequential(self.preprocess, *modules[:cut]), nn.Sequential(*modules[cut:])

    def add_hidden(self, widths: Sequence[int]) -> None:
        """Put fully connected layers of these widths, each with a ReLU, before the output layer."""
        name = self.output_name
        output = self.get_submodule(name)
        if not isinstance(output, nn.Linear):
            raise UsageError("--hidden is for networks whose output layer is fully connected")
        head = nn.Sequential()
        for inputs, outputs in pairwise([output.in_features, *widths]):
            head.extend([nn.Linear(inputs, outputs), relu()])
        self.set_submodule(name, head.append(nn.Linear(widths[-1], output.out_features)))
        self.hidden_names = tuple(f"{name}.{2 * place}" for place in range(len(widths)))

    def replace_output(self, classes: int) -> None:
        """Start afresh the output layers, the auxiliary ones too, for other classes."""
        auxiliary = (dict(flatten(getattr(self, head), head)) for head in self._auxiliary.values())
        for layers in (self.layers(), *auxiliary):
            name = _last_weighted(layers)
            weight = self.get_parameter(f"{name}.weight")
            inputs = weight.shape[1]
            fresh = nn.Linear(inputs, classes) if weight.ndim == 2 else nn.Conv2d(inputs, classes, 1)
            self.set_submodule(name, fresh.to(weight.device))


def flatten(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The named layers of a module, with nested sequences opened."""
    if isinstance(module, nn.Sequential):
        for child_name, child in module.named_children():
            yield from flatten(child, f"{name}.{child_name}")
    else:
        yield name, module


def _last_weighted(layers: Mapping[str, nn.Module]) -> str:
    return [name for name, layer in layers.items() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
