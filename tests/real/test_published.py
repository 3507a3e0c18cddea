"""Real photos and real weights, over gRPC, against timm and torchvision."""

import csv
import statistics

import numpy as np
import onnxruntime as ort
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from torchvision.transforms import functional as tv

from tests.support import cnnreg, json_lines

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAT = Image.fromarray(skimage.data.chelsea())


@pytest.mark.parametrize(
    ("network", "tta", "photos"),
    [
        ("resnet18", "center", 200),
        ("resnet18", "ten-crop", 20),
        pytest.param("resnet18", "center", None, marks=pytest.mark.slow),
        pytest.param("resnet50", "center", None, marks=pytest.mark.slow),
        pytest.param("resnet18", "ten-crop", None, marks=pytest.mark.slow),
        pytest.param("resnet50", "ten-crop", None, marks=pytest.mark.slow),
    ],
)
def test_the_reference_answers(shared_data, published, client, device, network, tta, photos):
    published(network)
    with (shared_data / "imagenet/reference.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["network"], row["tta"]) == (network, tta)][
            :photos
        ]
    records = client.classify(network, [shared_data / "imagenet" / row["file"] for row in rows], tta=tta)
    pairs = [(record.top[0], row) for record, row in zip(records, rows, strict=True)]
    agreement = statistics.mean(best.index == int(row["class"]) for best, row in pairs)
    gap = statistics.median(abs(best.probability - float(row["probability"])) for best, row in pairs)
    print(f"{network} {tta}: {agreement:.2%} of {len(rows)} agree; the median gap is {gap:.5f}")
    least, most = (0.99, 0.005) if device == "cpu" else (0.98, 0.01)
    assert agreement >= least
    assert gap <= most


@pytest.mark.slow
def test_vgg16_is_the_same_network_in_convolutional_form(published, client, tolerance, tmp_path):
    cnnreg("pull", "vgg16", tmp_path, "--registry", published("vgg16"))
    crop = np.asarray(tv.center_crop(CAT, 224))
    fixed = ort.InferenceSession(tmp_path / "classifier.onnx", providers=["CPUExecutionProvider"])
    (logits,) = fixed.run(["logits"], {"pixels": crop[None]})[0]
    for file in tmp_path.iterdir():
        file.unlink()  # 1.6 GB
    assert client.score_map("vgg16", crop).logits[:, 0, 0] == pytest.approx(logits, abs=20 * tolerance)

    photo = tv.center_crop(CAT, (300, 400))
    assert client.score_map("vgg16", photo, scale=384).logits.shape == (1000, 6, 10)

    # The plain way: slide the classifier over the last maps, one window at a time.
    model, votes = timm.create_model("vgg16.tv_in1k", pretrained=True).eval(), []
    with torch.no_grad():
        for scale in client.describe("vgg16").scales:
            pixels = tv.normalize(tv.to_tensor(tv.resize(photo, scale)), MEAN, STD)
            for maps in model.forward_features(torch.stack([pixels, pixels.flip(2)])):
                windows = maps.unfold(1, 7, 1).unfold(2, 7, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
                votes.append(model.forward_head(windows).mean(0).softmax(0))
    expected = torch.stack(votes).mean(0).topk(5)
    (record,) = client.classify("vgg16", photo, tta="multi-scale")
    assert [each.index for each in record.top] == expected.indices.tolist()
    assert [each.probability for each in record.top] == pytest.approx(expected.values.tolist(), abs=tolerance)


@pytest.mark.slow
def test_classify_exports_a_network_that_the_registry_lacks(tmp_path):
    CAT.save(tmp_path / "cat.jpg")
    done = cnnreg("classify", "resnet18", tmp_path / "cat.jpg", "--json", "--registry", tmp_path / "new")
    (record,) = json_lines(done.stdout)
    assert (record["model"], record["tta"]) == ("resnet18:1", "adaptive")
    assert record["top"][0]["label"] in ("tabby", "tiger cat", "Egyptian cat")
