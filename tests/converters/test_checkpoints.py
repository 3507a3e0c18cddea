"""Checkpoints from before torch 1.6, in the forms that today's torch no longer writes, and damaged ones."""

import pickle
import struct

import pytest
import torch

from cnnreg.converters.checkpoints import read_weights
from cnnreg.errors import InputError

# Pickle's opcodes, as the classes that these name are gone. The storage holds the numbers 0 to 7.
STORAGE = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x06cuda:0K\x08%btQ"
WHOLE, FROM_SECOND = STORAGE % b"N", STORAGE % b"(U\x011K\x01K\x07t"
LAYOUT = b"K\x01(K\x02K\x03t(K\x01K\x02t"  # offset 1, shape (2, 3), strides (1, 2)
REBUILT = b"ctorch._utils\n_rebuild_tensor\n(%b%btR"
TENSOR = REBUILT % (WHOLE, LAYOUT)


def checkpoint(tensor, length=8):
    head = [pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})]
    weights = b"\x80\x02ccollections\nOrderedDict\n)RU\x01w" + tensor + b"s."
    return b"".join([*head, weights, pickle.dumps(["0"], 2), struct.pack("<q8f", length, *range(8))])


@pytest.mark.parametrize(
    ("tensor", "shift"),
    [
        pytest.param(TENSOR, 0, id="rebuilt"),
        pytest.param(REBUILT % (FROM_SECOND, LAYOUT), 1, id="in a view of a storage"),
        pytest.param(b"ctorch\nFloatTensor\n)R(" + WHOLE + LAYOUT + b"tb", 0, id="by its state"),
        pytest.param(b"ctorch.nn.parameter\nParameter\n)R(" + TENSOR + b"NN\x88\x89tb", 0, id="parameter"),
    ],
)
def test_the_oldest_ways_to_pickle_a_tensor_are_read(tmp_path, tensor, shift):
    (tmp_path / "w.pth").write_bytes(checkpoint(tensor))
    assert (read_weights(tmp_path / "w.pth")["w"] - shift).tolist() == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_parameters_views_and_every_type_of_number_are_read(tmp_path, protocol, zipped):
    grid = torch.arange(12.0).view(3, 4)
    kinds = (torch.half, torch.bfloat16, torch.int16, torch.uint8, torch.bool)
    weights = {"parameter": torch.nn.Parameter(grid), "view": grid.T[1:], "empty": torch.empty(0)}
    weights |= {str(kind): grid.to(kind) for kind in kinds}
    others = {"seen": {1, 2}, "device": torch.device("cpu"), "shape": grid.shape, "dtype": grid.dtype}
    torch.save(
        weights | others, tmp_path / "w.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    expected = {key: value.detach() for key, value in weights.items()}
    torch.testing.assert_close(read_weights(tmp_path / "w.pth"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(checkpoint(TENSOR, length=6), id="a tensor that ends past its storage"),
        pytest.param(checkpoint(TENSOR, length=2**60), id="a storage longer than the file"),
        pytest.param(checkpoint(TENSOR.replace(b"U\x010", b"U\x019")), id="a storage that is absent"),
        pytest.param(bytes(10_240), id="zeros"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(InputError, match="is not a whole"):
        read_weights(tmp_path / "w.pth")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content = checkpoint(TENSOR)
    for length in range(len(content)):
        (tmp_path / "w.pth").write_bytes(content[:length])
        with pytest.raises(InputError, match="is not a whole"):
            read_weights(tmp_path / "w.pth")
