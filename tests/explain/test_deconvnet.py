import pytest
import torch
from torch import nn
from torch.nn import functional

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.networks import Network, build
from cnnreg.converters.networks.preprocessing import Normalize
from cnnreg.explain.deconvnet import Deconvnet, FeatureCell
from cnnreg.explain.layers import find_layer
from cnnreg.explain.strongest import patch


def convolution(weights, bias):
    layer = nn.Conv2d(1, 1, 2)
    layer.load_state_dict({"weight": torch.tensor([[weights]]).float(), "bias": torch.tensor([bias]).float()})
    return layer


def test_a_case_worked_by_hand():
    """The first filter takes a pixel less twice its lower right neighbour, plus 1. After ReLU and pooling:

        4 . 0 0
        . . . 6      (switches)      4 6      2·4 + 1·6 − 1·3 + 3·0 − 1 = 10
        . . 0 0          →           3 0
        . 3 0 0

    Going down, 10 becomes [20 10; −10 30] and returns to the switches. ReLU drops the −10, which the
    gradient would keep; it keeps the 30, where the forward pass was dead and the gradient would be zero.
    """
    network = Network(
        {
            "first": convolution([[1, 0], [0, -2]], bias=1),
            "relu1": nn.ReLU(inplace=True),
            "pool": nn.MaxPool2d(2),
            "second": convolution([[2, 1], [-1, 3]], bias=-1),
            "relu2": nn.ReLU(inplace=True),
        }
    )
    network.preprocess = Normalize([0], [1])
    image = [[3, 0, 0, 0, 0], [0, 0, 1, 5, 1], [0, 0, 0, 1, 0], [0, 2, 0, 1, 2], [0, 0, 0, 1, 1]]
    deconvnet = Deconvnet(network, find_layer(network, 5, "second"), torch.tensor([image]).float())
    assert deconvnet.maps.tolist() == [[[10]]]
    assert deconvnet.project(FeatureCell(0, 0, 0))[0].tolist() == [
        [20, 0, 0, 0, 0],
        [0, -40, 0, 10, 0],
        [0, 0, 30, 0, -20],
        [0, 0, 0, -60, 0],
        [0, 0, 0, 0, 0],
    ]


def as_in_the_paper(modules, x, unit):
    """Recorded switches and transposed convolutions, with no autograd."""
    trail = []
    for module in modules:
        switches = None
        if isinstance(module, nn.MaxPool2d):
            window = (module.kernel_size, module.stride, module.padding, 1, module.ceil_mode)
            _, switches = functional.max_pool2d(x, *window, return_indices=True)
        trail.append((module, x.shape, switches))
        x = module(x.clone())
    signal = torch.zeros_like(x)
    signal[0, *unit] = x[0, *unit]
    for module, shape, switches in reversed(trail):
        if isinstance(module, nn.Conv2d):
            full = functional.conv_transpose2d(
                signal, module.weight, None, module.stride, groups=module.groups
            )
            pad = module.padding[0]
            signal = functional.pad(full, (0, 16, 0, 16))[..., pad : pad + shape[2], pad : pad + shape[3]]
        elif isinstance(module, nn.BatchNorm2d):
            signal = signal * (module.weight / (module.running_var + module.eps).sqrt())[:, None, None]
        elif isinstance(module, nn.ReLU):
            signal = signal.clamp(min=0)
        elif switches is not None:
            unpooled = torch.zeros(shape).flatten(2).scatter_add(2, switches.flatten(2), signal.flatten(2))
            signal = unpooled.view(shape)
    return signal[0]


@pytest.mark.parametrize(
    ("name", "layer_name"),
    [
        ("zfnet", "features.4"),
        ("alexnet-2012", "features.4"),
        ("vgg11-bn", "features.8"),
        ("lenet5", "pool2"),
    ],
)
@torch.no_grad()
def test_it_equals_the_papers_steps_and_stays_within_the_patch(name, layer_name):
    """Between them these have strides, groups, LRN, batch normalisation, and pools that overlap."""
    torch.manual_seed(0)
    with torch.device("meta"):
        network = build(name).eval()
    layer = find_layer(network, lookup(name).preprocessing.crop, layer_name)
    names = list(network.layers())
    modules = list(network.layers().values())[: names.index(layer.source) + 1]
    for module in modules:  # the fully connected layers would take seconds to fill
        for key, tensor in module.to_empty(device="cpu").state_dict().items():
            tensor.copy_(
                torch.rand(tensor.shape) + 0.5 if key == "running_var" else torch.randn(tensor.shape) / 4
            )
    image = torch.rand(3, 90, 101)
    deconvnet = Deconvnet(network, layer, image)
    unit = FeatureCell(*map(int, torch.unravel_index(deconvnet.maps.argmax(), deconvnet.maps.shape)))
    projection = deconvnet.project(unit)

    expected = as_in_the_paper(modules, network.preprocess(image[None]), unit)
    torch.testing.assert_close(projection, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
    assert projection[:, *patch(layer, unit, 90, 101)].count_nonzero() == projection.count_nonzero() > 0
