import csv
import hashlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision import transforms

from cnnreg.converters import export
from cnnreg.converters.convert import register_network
from cnnreg.converters.export import export_network
from cnnreg.converters.networks import build
from cnnreg.converters.networks.preprocessing import MeanImage, Normalize
from cnnreg.converters.published import PUBLISHED, PublishedFile
from cnnreg.errors import ConflictError, NotFoundError, UnavailableError, UsageError
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, WEIGHTS, Grid
from tests.converters.oracles import assert_close, imagenet_normalized, manifest_for, open_graph, pixels
from tests.converters.stand_in import published_alexnet, torchvision_model, web_server
from tests.support import cnnreg, json_lines


@pytest.fixture
def lenet_file(tmp_path):
    torch.save(build("lenet").state_dict(), tmp_path / "lenet.pth")
    return tmp_path / "lenet.pth"


@pytest.mark.slow
def test_plain_export_of_alexnet_downloads_it_and_matches_torchvision(registry, tmp_path, no_gradients):
    with published_alexnet(tmp_path) as alexnet:
        environment = alexnet.environment | {"CNNREG_REGISTRY": str(tmp_path / "registry")}
        assert cnnreg("export", "alexnet", env=environment).stdout == "alexnet:1\n"

        (tmp_path / "cache" / "alexnet-owt-7be5be79.pth").unlink()
        again = cnnreg("export", "alexnet", env=environment | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert again.stdout == "alexnet:1\n"
        assert "sqlalchemy" in again.stderr
        assert "torch" not in again.stderr
        assert alexnet.requests == ["/alexnet-owt-7be5be79.pth"]

        refused = cnnreg("export", "alexnet", "--name", "a", env=environment | {"PYTHONPATH": ""}, expect=1)
        assert "not 7be5be79" in refused.stderr

    [summary] = registry.versions()
    version, sample = registry.resolve(summary.name), pixels(224, 224)
    manifest = version.manifest
    assert_close(
        open_graph(registry, version, CLASSIFIER)(sample)["logits"],
        alexnet.model(imagenet_normalized(sample)),
    )
    assert (manifest.origin.kind, manifest.origin.sha256) == ("published", alexnet.sha256)
    assert manifest.origin.source == "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
    assert (manifest.default_protocol, manifest.labels[281], manifest.synsets[281]) == (
        "adaptive",
        "tabby",
        "n02123045",
    )


def test_weights_that_cannot_be_had_name_the_address_and_the_ways_on(tmp_path, empty_caches):
    with web_server(tmp_path) as server:
        done = cnnreg("export", "alexnet", "--mirror", server.url, "--registry", tmp_path / "r", expect=1)
    [line] = done.stderr.splitlines()
    assert all(
        part in line
        for part in (f"{server.url}/alexnet-owt", "--mirror", "--weights", "train", "--untrained")
    )
    assert (done.stdout, (tmp_path / "r").exists()) == ("", False)


@pytest.mark.slow
def test_a_users_fine_tuned_model_exports_with_its_labels(registry, tmp_path, no_gradients):
    model, sample = torchvision_model("resnet18", num_classes=3), pixels(224, 224)
    torch.save({"state_dict": torch.nn.DataParallel(model).state_dict()}, tmp_path / "pets.pth")
    (tmp_path / "pets.txt").write_text("cat\ndog\nfish\n")
    arguments = "--weights", "pets.pth", "--labels", "pets.txt", "--name", "pets", "--registry", "registry"
    done = cnnreg("export", "resnet18", *arguments, "--json", cwd=tmp_path)

    assert json_lines(done.stdout) == [{"model": "pets:1", "network": "resnet18", "trained": True}]
    version = registry.resolve("pets")
    manifest = version.manifest
    assert (manifest.labels, manifest.synsets, manifest.default_protocol) == (
        ("cat", "dog", "fish"),
        (),
        "center",
    )
    assert (manifest.origin.kind, manifest.origin.source) == ("file", "pets.pth")
    assert (manifest.score_grid, manifest.class_grid) == (
        Grid(stride=32, centre=96),
        Grid(stride=32, centre=0),
    )
    assert_close(
        open_graph(registry, version, CLASSIFIER)(sample)["logits"], model(imagenet_normalized(sample))
    )
    model.load_state_dict(safetensors.torch.load_file(registry.file(version, WEIGHTS)))


def test_only_other_weights_or_a_new_revision_make_a_new_version(registry, lenet_file, tmp_path, monkeypatch):
    def number(path):
        return export_network(registry, "lenet", weights=path).number

    state = torch.load(lenet_file)
    safetensors.torch.save_file(state, tmp_path / "same.safetensors")
    torch.save(state | {"fc3.bias": state["fc3.bias"] + 1}, tmp_path / "other.pth")
    files = lenet_file, lenet_file, tmp_path / "other.pth", tmp_path / "same.safetensors"
    assert [number(path) for path in files] == [1, 1, 2, 1]
    monkeypatch.setattr(export, "REVISION", export.REVISION + 1)
    assert number(lenet_file) == 3


@pytest.mark.parametrize("step", [Normalize([0.6], [0.05]), MeanImage(torch.rand(1, 32, 32), [0.05])])
def test_a_trained_versions_weights_bring_their_preprocessing_along(registry, step):
    network, sample = build("lenet"), pixels(32, 32)
    network.preprocess = step
    trained = register_network(registry, "trained", network, manifest_for("lenet"))
    exported = export_network(registry, "lenet", weights=registry.file(trained, WEIGHTS))
    first, second = (open_graph(registry, each, CLASSIFIER)(sample)["logits"] for each in (trained, exported))
    assert_close(second, first)


def test_other_options_make_a_new_version(registry):
    choices = {}, {"shortcut": "A"}, {"shortcut": "B"}
    versions = [export_network(registry, "resnet20-cifar", untrained=True, options=each) for each in choices]
    assert [version.number for version in versions] == [1, 1, 2]
    assert versions[2].manifest.network_options == {"shortcut": "B"}


def test_a_published_file_given_by_hand_counts_as_published(registry, lenet_file, monkeypatch):
    sha256 = hashlib.sha256(lenet_file.read_bytes()).hexdigest()
    monkeypatch.setitem(PUBLISHED, "lenet", (PublishedFile("lenet.pth", "nowhere", sha256),))
    version = export_network(registry, "lenet", weights=lenet_file)
    assert version.manifest.origin.kind == "published"
    assert export_network(registry, "lenet") == version


def test_exports_at_once_make_one_version(registry, lenet_file):
    with ThreadPoolExecutor(3) as pool:
        versions = pool.map(lambda _: str(export_network(registry, "lenet", weights=lenet_file)), range(3))
    assert set(versions) == {"lenet:1"}


def test_an_untrained_version_is_marked_and_reached_only_by_its_number(registry, tmp_path):
    done = cnnreg("export", "lenet5", "--untrained", "--registry", tmp_path / "registry")
    assert (done.stdout, "untrained" in done.stderr) == ("lenet5:1\n", True)
    twin = export_network(registry, "lenet5", name="twin", untrained=True)
    assert msgspec.to_builtins(twin.manifest) == msgspec.to_builtins(registry.resolve("lenet5:1").manifest)
    with pytest.raises(NotFoundError):
        registry.resolve("lenet5")


@pytest.mark.parametrize(
    ("network", "arguments", "error", "message"),
    [
        ("zfnet", {}, NotFoundError, "no published weights.*--weights.*train zfnet.*--untrained"),
        ("resnet50", {"options": {"stride-on": "1x1"}}, UsageError, "need --shortcut B --stride-on 3x3"),
        ("resnet18", {"options": {"shortcut": "A"}}, UsageError, "need --shortcut B"),
        ("resnet18", {"labels": ["a", "b"]}, UsageError, "1000 classes, but --labels names 2"),
        ("lenet", {"untrained": True, "name": "a/b"}, UsageError, "a/b"),
    ],
)
def test_an_export_that_cannot_be_right_is_refused(registry, network, arguments, error, message):
    with pytest.raises(error, match=message):
        export_network(registry, network, **arguments)
    assert registry.versions() == []


def test_a_name_keeps_its_labels(registry, lenet_file):
    export_network(registry, "lenet", weights=lenet_file)
    with pytest.raises(ConflictError):
        export_network(registry, "lenet", weights=lenet_file, labels=list("abcdefghij"))
    with pytest.raises(UsageError, match="not both"):
        export_network(registry, "lenet", weights=lenet_file, untrained=True)


def from_the_hub(registry, network):
    try:
        return export_network(registry, network)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("network", ["resnet18", pytest.param("resnet50", marks=pytest.mark.slow)])
def test_published_weights_give_timms_answers_on_real_photos(registry, shared_data, network):
    classify = open_graph(registry, from_the_hub(registry, network), CLASSIFIER)
    centre = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    with (shared_data / "imagenet" / "reference.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["network"], row["tta"]) == (network, "center")][
            :20
        ]
    assert len(rows) == 20
    for row in rows:
        photo = Image.open(shared_data / "imagenet" / row["file"]).convert("RGB")
        probabilities = torch.tensor(classify(np.array([centre(photo)]))["logits"][0]).softmax(0)
        assert probabilities.argmax() == int(row["class"])
        assert float(probabilities.max()) == pytest.approx(float(row["probability"]), abs=1e-3)


@pytest.mark.slow
def test_published_vgg16_slides(registry):
    version, sample = from_the_hub(registry, "vgg16"), pixels(224, 224)
    sliding = open_graph(registry, version, CONVOLUTIONAL)
    assert_close(sliding(sample)["logits"], open_graph(registry, version, CLASSIFIER)(sample)["logits"])
    assert sliding(pixels(384, 512))["score_map"].shape == (1, 1000, 6, 10)
    assert version.manifest.score_grid == Grid(stride=32, centre=111.5)
