"""Tiny timm and Transformers models, saved to folders, against their own frameworks."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import transformers
from click.testing import CliRunner
from msgspec.structs import replace
from PIL import Image

from cnnreg import Classifier
from cnnreg.cli.commands.importing import import_
from cnnreg.converters.configs import transformers_preprocessing
from cnnreg.converters.importing import Conventions, frameworks, hub, import_folder, import_repository
from cnnreg.converters.importing.conventions import settle
from cnnreg.converters.importing.repositories import open_folder
from cnnreg.converters.importing.signature import FREE, TensorSpec
from cnnreg.errors import CnnregError, InputError, NotFoundError, UsageError
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL
from cnnreg.registry.pull import pull
from cnnreg.service.inference.preprocessing import centre_input
from tests.converters.oracles import assert_close, open_graph
from tests.converters.stand_in import unsettle_batch_norms
from tests.support import encode, picture

PHOTOS = [picture(91, 58, 1), picture(47, 80, 2)]
PETS = ("cat", "dog", "fish")
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 32, "patch_size": 16, "initializer_range": 0.3}


def assert_classifies(registry, version, expected):
    with Classifier(str(version), registry=registry, device="cpu") as classifier:
        records = classifier.classify(map(encode, PHOTOS))
        found = [
            [each.probability for each in sorted(record.top, key=lambda each: each.index)]
            for record in records
        ]
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def save_transformers(folder, kind, config, processor):
    torch.manual_seed(0)
    model = unsettle_batch_norms(kind(config)).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor(PHOTOS, return_tensors="pt")["pixel_values"]


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_timm_cnn(registry, tmp_path):
    torch.manual_seed(0)
    model = unsettle_batch_norms(timm.create_model("test_efficientnet", num_classes=3)).eval()
    model.pretrained_cfg |= {
        "input_size": (3, 64, 64),
        "crop_pct": 0.9,
        "mean": (0.3, 0.4, 0.5),
        "std": (0.5,) * 3,
    }
    folder = tmp_path / "cache" / "models--someone--pets" / "snapshots" / "0123abc"
    timm.models.save_for_hf(model, folder, model_config={"label_names": PETS}, safe_serialization=True)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Pets\n")

    version = import_repository(registry, folder)
    manifest = version.manifest
    assert (str(version), manifest.network, manifest.labels) == ("pets:1", "timm/test_efficientnet", PETS)
    assert (manifest.origin.source, manifest.origin.licence) == ("hf://someone/pets@0123abc", "mit")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(photo) for photo in PHOTOS])
    assert_classifies(registry, version, model(images).softmax(1))
    assert import_repository(registry, folder) == version

    whole = np.asarray(picture(160, 96))[None]
    normalized = (
        torch.tensor(whole).permute(0, 3, 1, 2) / 255 - torch.tensor([0.3, 0.4, 0.5]).view(3, 1, 1)
    ) / 0.5
    with torch.no_grad():
        windows = torch.nn.functional.avg_pool2d(model.forward_features(normalized), 2, 1)
        expected = model.classifier(windows.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    found = open_graph(registry, version, CONVOLUTIONAL)(whole)
    assert_close(found["score_map"], expected)
    assert_close(found["features"], windows.mean((2, 3)))


def test_timms_layers_are_those_that_were_saved(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, global_pool="max").eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    edit(tmp_path / "config.json", model_args={})  # as before timm 1.1
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(frameworks.load(open_folder(tmp_path)).module(images), model(images))

    edit(tmp_path / "config.json", model_args={"num_classes": 3}, num_classes=1000)
    with pytest.raises(InputError, match="both 3 and 1000, so timm would leave the output layer random"):
        frameworks.load(open_folder(tmp_path))


@pytest.mark.parametrize(
    ("status", "revision", "message"),
    [(404, "@mian", "no revision 'mian' of a/b"), (404, "", "doesn't offer a/b"), (403, "", "HF_TOKEN")],
)
def test_a_mirrors_plain_refusal_is_explained(registry, tmp_path, monkeypatch, status, revision, message):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            with pytest.raises(NotFoundError, match=message):
                import_repository(registry, f"hf://a/b{revision}")
        finally:
            server.shutdown()


def test_torch_weights_are_sent_to_export_before_a_name_is_asked_for(registry, vit):
    done = CliRunner().invoke(import_, [str(vit[0] / "model.safetensors"), "--registry", str(registry)])
    assert "use `cnnreg export NETWORK --weights`" in str(done.exception)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "my vit"
    config = transformers.ViTConfig(
        **VIT, id2label=dict(enumerate(PETS)), problem_type="multi_label_classification"
    )
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return folder, *save_transformers(folder, transformers.ViTForImageClassification, config, processor)


def test_a_transformer_with_independent_labels_whose_repository_offers_code(registry, vit, tmp_path):
    source, model, images = vit
    folder = shutil.copytree(source, tmp_path / source.name)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = ("AutoConfig", "AutoModel", "AutoModelForImageClassification", "AutoImageProcessor")
    for file in ("config.json", "preprocessor_config.json"):
        edit(folder / file, auto_map=dict.fromkeys(classes, "own.Own"))
    edit(folder / "config.json", attn_implementation="someone/kernel", _attn_implementation="someone/kernel")

    version = import_repository(registry, folder)
    assert (str(version), list(version.manifest.files)) == ("my-vit:1", [CLASSIFIER])
    assert_classifies(registry, version, model(images).logits.sigmoid())
    graph = onnx.load(registry.file(version, CLASSIFIER), "protobuf").graph
    assert "Shape" not in {node.op_type for node in graph.node}  # it would stall a GPU
    crops = np.stack([centre_input(encode(photo), version.manifest.preprocessing) for photo in PHOTOS])
    features = model.vit(images).last_hidden_state[:, 0].detach()
    assert_close(open_graph(registry, version, CLASSIFIER)(crops)["features"], features)

    edit(folder / "config.json", model_type="own", architectures=["OwnForImageClassification"])
    with pytest.raises(InputError, match="own code is never run"):
        import_repository(registry, folder)
    assert not (tmp_path / "ran").exists()


def test_a_backbone_gives_only_features_and_can_be_moved(registry, tmp_path):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32)
    config = transformers.Dinov2Config(**VIT | {"image_size": 64})
    model, images = save_transformers(tmp_path / "dino", transformers.Dinov2Model, config, processor)
    version = import_repository(registry, tmp_path / "dino")
    exactly = replace(version.manifest.preprocessing, colours="stored")
    crops = np.stack([centre_input(encode(photo), exactly) for photo in PHOTOS])
    found = open_graph(registry, version, CLASSIFIER)(crops)
    assert (version.manifest.labels, list(found)) == ((), ["features"])
    assert_close(found["features"], model(images).pooler_output.detach())

    pull(registry, version, tmp_path / "pulled")
    assert import_folder(Registry(tmp_path / "other"), tmp_path / "pulled").manifest == version.manifest


def test_an_image_processor_within_a_joint_processor_is_read(vit, tmp_path):
    """As Transformers saves CLIP's and SigLIP's."""
    own = shutil.copytree(vit[0], tmp_path / "vit") / "preprocessor_config.json"
    settings = json.loads(own.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}
    own.rename(own.with_name("processor_config.json")).write_text(json.dumps({"image_processor": settings}))
    repository = open_folder(own.parent)
    for stated in (repository.config.preprocessing(), frameworks.load(repository).preprocessing):
        assert stated.mean == pytest.approx((0.1, 0.2, 0.3))


def without_head(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(
        {k: v for k, v in weights.items() if "classifier" not in k}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_head, "lack classifier.bias, classifier.weight, which would be left random"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "transformers can't load"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json can't be used"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "give --crop PIXELS, .*--mean"),
        (
            lambda folder: edit(folder / "preprocessor_config.json", resample=5),
            "the hamming filter.*give --interpolation bicubic",
        ),
        (lambda folder: edit(folder / "preprocessor_config.json", size=48), "can't take a crop of 48"),
        (lambda folder: edit(folder / "config.json", problem_type="regression"), "is a regressor"),
        (
            lambda folder: edit(folder / "config.json", architectures=["YolosForObjectDetection"]),
            "not an image cl",
        ),
    ],
)
def test_a_repository_that_cannot_be_right_is_refused(registry, vit, tmp_path, damage, message):
    damage(folder := shutil.copytree(vit[0], tmp_path / "vit"))
    with pytest.raises(CnnregError, match=message):
        import_repository(registry, folder)
    assert registry.versions() == []


def test_options_that_cannot_be_right(registry, vit):
    with pytest.raises(UsageError, match="2 labels, but the model has 3 classes"):
        import_repository(registry, vit[0], labels=("a", "b"))
    with pytest.raises(UsageError, match="not of the form hf://OWNER/MODEL"):
        import_repository(registry, "hf://resnet")


def test_the_error_names_the_extra(registry, vit, monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda library: library != "timm")
    with pytest.raises(CnnregError, match=r"needs timm: pip install 'cnnreg\[hub\]'"):
        import_repository(registry, vit[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 48, "width": 32}}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {"resample": Image.Resampling.NEAREST}),
        ("ViT", {"resample": Image.Resampling.LANCZOS}),
        *((kind, {}) for kind in ("DeiT", "Beit", "CLIP", "Siglip", "Levit", "PoolFormer", "MobileNetV2")),
    ],
    ids=str,
)
def test_image_processors_are_read_to_the_pixel(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    stated = transformers_preprocessing(json.loads(processor.to_json_string()), "a config")
    feed = settle(
        TensorSpec("x", "float32", (FREE, 3, FREE, FREE)), Conventions().over(stated), labelled=True
    )
    for photo in (picture(501, 334), picture(299, 412)):
        ours = feed.prepare(centre_input(np.asarray(photo), feed.preprocessing)[None])
        np.testing.assert_allclose(ours, processor(photo, return_tensors="np")["pixel_values"], atol=1e-4)
