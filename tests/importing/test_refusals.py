"""What can't be known is asked for, and what can't be trusted is refused. Neither registers anything."""

import onnx
import pytest

from cnnreg.errors import InputError, UsageError
from tests.importing.graphs import model
from tests.support import LABELS


@pytest.fixture(autouse=True)
def _nothing_is_registered(registry):
    yield
    assert registry.versions() == []


def test_everything_unknown_is_asked_for_at_once(imported):
    with pytest.raises(
        UsageError, match=r"--labels .*--channels .*--range .*--mean .*--std .*--preset"
    ) as asked:
        imported(model(), labels=None)
    assert not any(option in str(asked.value) for option in ("--layout", "--crop", "--scores"))
    with pytest.raises(UsageError, match=r"give --layout nchw\|nhwc, --crop PIXELS$"):
        imported(model("float[n, c, h, w]"), preset="caffe")


@pytest.mark.parametrize(
    ("conventions", "message"),
    [
        ({"range": 255}, "don't suit levels from 0 to 255"),
        ({"mean": (123, 116, 103)}, "don't suit levels from 0 to 1:"),
        ({"range": 255, "mean": (123,), "std": (0.017,)}, "--std divides"),
        ({"mean": (0.5, 0.5)}, "one number or three"),
        ({"std": (0,)}, "above 0"),
        ({"mean": (float("nan"),)}, "one number or three"),
        ({"layout": "nhwc"}, "has 16 channels"),
        ({"crop": 20}, "doesn't fit"),
        ({"resize": 10}, "--resize must lie between"),
        ({"output": "prob"}, r"no scores named 'prob'; it gives 'logits' \(7 scores\)"),
        ({"labels": LABELS[:5]}, r"there are 5 labels, but the model gives 'logits' \(7 scores\)"),
    ],
)
def test_options_that_cannot_be_right(imported, conventions, message):
    with pytest.raises(UsageError, match=message):
        imported(model(), preset="torchvision", **conventions)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"takes": "float[n, 4, 16, 16]"}, "one or three channels"),
        ({"takes": "float[n, 768]"}, "four axes"),
        ({"takes": "int64[n, 3, 16, 16]"}, "floats or uint8"),
        ({"takes": "float[1] mask, float[n, 3, 16, 16]"}, "one batch of images"),
        ({"gives": "float[n, 4, 7, 7] pool"}, "not a classifier"),
        ({"after": "logits = com.example.Magic(fc)"}, r"custom operators \('com.example.Magic'\)"),
        ({"after": "logits = Magic(fc)"}, "can't load the model.*Magic"),
        ({"after": "logits = Log(fc)"}, "not finite"),
        (
            {
                "after": """yes = Constant<value = bool {1}>()
                    logits = If(yes) <then_branch = a () => (float[n, 7] y) {y = com.example.Magic(fc)},
                                      else_branch = b () => (float[n, 7] z) {z = Identity(fc)}>"""
            },
            "custom operators",
        ),
    ],
)
def test_models_that_cannot_be_served(imported, shape, message):
    with pytest.raises(InputError, match=message):
        imported(model(**shape), preset="inception")


@pytest.mark.parametrize(
    "content", [b"", b"PK\3\4 a torch checkpoint", model().SerializeToString()[:900]], ids=len
)
def test_a_file_that_is_no_model(imported, tmp_path, content):
    (tmp_path / "x.onnx").write_bytes(content)
    with pytest.raises(InputError, match="not an ONNX model"):
        imported(tmp_path / "x.onnx", preset="inception")


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "short"])
@pytest.mark.parametrize("holder", ["initializer", "attribute"])
def test_external_data_must_be_whole_and_in_the_models_folder(imported, tmp_path, way, holder):
    folder, secret = tmp_path / "model", tmp_path / "secret"
    folder.mkdir()
    secret.write_bytes(bytes(28))
    (folder / "short").write_bytes(bytes(20))
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    source = model(
        after="extra = Constant<value = float[7] {0, 0, 0, 0, 0, 0, 0}>()  logits = Add(fc, extra)"
    )
    tensor = source.graph.initializer[-1] if holder == "initializer" else source.graph.node[-2].attribute[0].t
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=[7], data_type=1, data_location="EXTERNAL"))
    location = {"parent": "../secret", "absolute": str(secret), "linked folder": "up/secret"}.get(way, way)
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value="28")
    (folder / "x.onnx").write_bytes(source.SerializeToString())
    with pytest.raises(InputError, match="can't be read" if way == "short" else "outside its own folder"):
        imported(folder / "x.onnx", preset="inception")
