import numpy as np
import onnx
import pytest
from scipy.special import softmax

from tests.importing.graphs import CAFFE_MEAN, SIDE, torch_logits, weights, zoo_model
from tests.support import LABELS, cnnreg, json_lines, picture


@pytest.mark.slow
def test_import_classify_pull_and_import_elsewhere(tmp_path):
    arrays, photo = weights(spread=0.02), picture(SIDE, SIDE)
    onnx.save(zoo_model(7, arrays), tmp_path / "zoo.onnx")
    (tmp_path / "labels.txt").write_text("\r\n".join(LABELS), "utf-8-sig")
    photo.save(tmp_path / "photo.png")

    def run(line, expect=0):
        return cnnreg(*line.split(), cwd=tmp_path, expect=expect)

    assert "--channels rgb|bgr" in run("import zoo.onnx --name zoo --registry a", expect=2).stderr
    pixels = "--channels BGR --range 255 --mean 103.939,116.779,123.68 --std 1"
    assert run(f"import zoo.onnx --name zoo --labels labels.txt {pixels} --registry a").stdout == "zoo:1\n"
    run("pull zoo pulled --registry a")
    assert "leave the rest out" in run("import pulled --preset caffe --registry b", expect=2).stderr
    assert json_lines(run("import pulled --json --registry b").stdout)[0]["model"] == "zoo:1"

    [record] = json_lines(run("classify zoo photo.png --json --device cpu --registry b").stdout)
    planes = (np.asarray(photo)[..., ::-1] - CAFFE_MEAN).transpose(2, 0, 1)[None]
    expected = softmax(torch_logits(planes, arrays)[0])
    assert record["top"][0]["label"] == LABELS[expected.argmax()]
    assert record["top"][0]["probability"] == pytest.approx(expected.max(), abs=1e-4)
