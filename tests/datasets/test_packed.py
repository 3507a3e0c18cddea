"""Data sets whose images lie inside other files: Parquet, tar shards, archives and arrays."""

import gc
import io
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.io import savemat

from cnnreg.datasets import class_names, expansion, open_dataset, open_images
from cnnreg.errors import InputError, NotFoundError, UsageError
from tests.datasets.support import png, read, write

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
PLANES = PIXELS.transpose(0, 3, 1, 2).reshape(2, -1)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def write_parquet(path, labels, column="label", names=("zebra", "ant")):
    images = [png() for _ in labels]
    features = {"image": {"_type": "Image"}, column: {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"image": [{"bytes": image, "path": None} for image in images], column: labels})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path
    )
    return images


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def pixels(sample):
    return np.asarray(Image.open(io.BytesIO(sample.read())))


@pytest.mark.parametrize("column", ["label", "fine_label", "animal"])
@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_a_hugging_face_repository(tmp_path, column, name):
    images = [
        image for n in (0, 1) for image in write_parquet(tmp_path / name.format("train", n), [1, 0], column)
    ]
    write_parquet(tmp_path / name.format("validation", 0), [1], column)
    write_parquet(tmp_path / name.format("test", 0), [-1], column)
    data = open_dataset(tmp_path)
    gc.collect()
    assert [(each.label, each.read()) for each in data.train] == list(
        zip(["ant", "zebra"] * 2, images, strict=True)
    )
    assert class_names(data.train) == ("zebra", "ant")
    assert data.for_evaluation == data.val


def test_parquet_faults_are_named(tmp_path):
    write_parquet(tmp_path / "cropped/train.parquet", [0])
    write_parquet(tmp_path / "whole/train.parquet", [2])
    with pytest.raises(InputError, match=r"several data sets \(cropped, whole\)"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match="class 2, but names only 2"):
        open_dataset(tmp_path / "whole")
    os.truncate(tmp_path / "whole/train.parquet", 100)
    with pytest.raises(InputError, match="cut short"):
        open_dataset(tmp_path / "whole")
    (tmp_path / "whole/train.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        open_dataset(tmp_path / "whole")


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize(("extension", "form"), [("cls", "{}"), ("json", '{{"label": {}}}'), ("txt", "{}\n")])
def test_webdataset(tmp_path, suffix, extension, form):
    images = {name: png() for name in ("train-08", "train-09", "train-10", "val-00")}
    for at, (name, image) in enumerate(images.items()):
        label = form.format(at % 2).encode()
        write_tar(
            tmp_path / f"{name}{suffix}", {f"s.{extension}": label, "s.depth.png": png(), "s.png": image}
        )
    (tmp_path / "classnames.txt").write_text("zebra\nant\n")
    ranged = open_dataset(tmp_path / f"train-{{09..10}}{suffix}").train
    gc.collect()
    assert [(each.label, each.read()) for each in ranged] == [
        ("ant", images["train-09"]),
        ("zebra", images["train-10"]),
    ]
    assert read(tmp_path)[0]["val"] == f"val-00{suffix}::s.png=ant"
    assert read(tmp_path / f"val-00{suffix}", tmp_path)[0] == {"train": f"val-00{suffix}::s.png=ant"}


def test_faults_of_shards_are_named(tmp_path):
    for n in (0, 1):
        write_tar(tmp_path / f"{n}.tar", {"a.png": png(), "a.cls": b"0", "b.png": png(), "b.cls": b"1"})
    with pytest.raises(NotFoundError, match=r"2\.tar does not exist"):
        open_dataset(tmp_path / "{0..2}.tar")
    with pytest.raises(UsageError, match="more than 1,000,000"):
        open_dataset(tmp_path / "{0..99999999999}.tar")
    os.truncate(tmp_path / "1.tar", 2048)
    with pytest.raises(InputError, match=r"1\.tar is damaged or cut short"):
        open_dataset(tmp_path)


def test_shards_without_label_files(tmp_path):
    write_tar(tmp_path / "train/n01440764.tar", {"a.JPEG": png()})
    write_tar(tmp_path / "train/more.tar", {"photos/ant/b.png": png(), "c.png": png()})
    assert read(tmp_path)[0] == {
        "train": "train/more.tar::photos/ant/b.png=ant train/n01440764.tar::a.JPEG=n01440764"
    }
    assert len(open_images(tmp_path)) == 3


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_unpacked_once(tmp_path, cache, kind):
    write(tmp_path / "in/pets", "train/a.png", "train/b.png", **{"labels.csv": "id,breed\na,pug\nb,chow\n"})
    archive = tmp_path / shutil.make_archive(tmp_path / "pets", kind, tmp_path / "in")
    assert "Unpacking" in read(archive)[1]
    assert read(archive)[1] == ""
    assert open_dataset(archive).train[1].read() == (tmp_path / "in/pets/train/b.png").read_bytes()
    os.truncate(archive, 200)
    with pytest.raises(InputError, match="damaged or cut short"):
        open_dataset(archive)


def test_a_shards_json_may_state_a_split_or_a_list_of_classes(tmp_path):
    records = [(["ant"], "train"), (["bee"], "train"), (["ant", "bee"], "train"), (["bee"], "test")]
    members = {}
    for number, (labels, split) in enumerate(records):
        members[f"{number}.png"] = png()
        members[f"{number}.json"] = json.dumps({"labels": labels, "split": split}).encode()
    write_tar(tmp_path / "a.tar", members)
    splits, said = read(tmp_path)
    assert splits == {"train": "a.tar::0.png=ant a.tar::1.png=bee", "test": "a.tar::3.png=bee"}
    assert "2.png is both 'ant' and 'bee'" in said


def test_a_zip_from_macos_keeps_its_accents(tmp_path, cache):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as file:
        file.writestr("caf??/a.png", png())
        file.writestr("thé/a.png", png())
    archive.write_bytes(archive.read_bytes().replace(b"caf??", "café".encode()))  # UTF-8, without its flag
    assert class_names(open_dataset(archive).train) == ("café", "thé")


def test_an_archive_stays_inside_its_folder(tmp_path, cache):
    write_tar(tmp_path / "a.tar", {"../../../../out.png": png()})
    with pytest.raises(InputError, match="not safe to unpack"):
        open_dataset(tmp_path / "a.tar")
    assert not list(cache.rglob("*.png"))


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "shard.tar.gz", "a.parquet"])
def test_a_small_file_that_unpacks_to_a_vast_one_is_refused(tmp_path, cache, monkeypatch, name):
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED", 2**20)
    images = {f"ant/{number}.png": png() + bytes(2**18) for number in range(8)}
    if name == "a.parquet":
        pq.write_table(
            pa.table({"image": [*images.values()], "label": ["ant"] * 8}), tmp_path / name, compression="zstd"
        )
    else:
        write(tmp_path / "in", **images, **({"ant/0.cls": "ant"} if "shard" in name else {}))
        stem, _, suffix = name.partition(".")
        shutil.make_archive(tmp_path / stem, "zip" if suffix == "zip" else "gztar", tmp_path / "in")
    with pytest.raises(InputError, match="unpacks to over 100 times its size"):
        open_dataset(tmp_path / name).train[0].read()
    assert not list(cache.rglob("*.png"))

    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED", 2**22)
    assert open_dataset(tmp_path / name).train[0].read() == images["ant/0.png"]


@pytest.mark.parametrize("protocol", [2, 5])
def test_cifars_pickles(tmp_path, protocol):
    def dump(**files):
        return {name: pickle.dumps(content, protocol) for name, content in files.items()}

    batch = {b"data": PLANES, b"labels": [1, 0], b"fine_labels": [1, 0], b"coarse_labels": [0, 0]}
    names = {b"label_names": [b"zebra", b"ant"], b"fine_label_names": [b"zebra", b"ant"]}
    write(
        tmp_path / "10/cifar-10-batches-py",
        **dump(data_batch_1=batch, test_batch=batch, **{"batches.meta": names}),
    )
    write(tmp_path / "100", **dump(train=batch, test=batch, meta=names))
    for folder in ("10", "100"):
        data = open_dataset(tmp_path / folder)
        assert [each.label for each in data.train + data.test] == ["ant", "zebra"] * 2
        assert np.array_equal(pixels(data.test[1]), PIXELS[1])


def test_a_pickle_runs_nothing(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps(Maker()))
    with pytest.raises(InputError, match=r"would run posix\.mkdir"):
        open_dataset(tmp_path)
    assert not (tmp_path / "made").exists()


def test_binary_matlab_and_numpy_arrays(tmp_path):
    names = "zebra\nant\n\n"
    write(
        tmp_path / "cifar",
        **{"test_batch.bin": np.c_[np.uint8([1, 0]), PLANES].tobytes(), "batches.meta.txt": names},
    )
    large = PIXELS.repeat(3, 1).repeat(3, 2)
    by_columns = b"".join(image[..., channel].tobytes("F") for image in large for channel in range(3))
    write(tmp_path / "stl", **{"test_X.bin": by_columns, "test_y.bin": b"\2\1", "class_names.txt": names})
    (tmp_path / "svhn").mkdir()
    savemat(tmp_path / "svhn/test_32x32.mat", {"X": np.stack(PIXELS, -1), "y": [[1], [10]]})
    np.savez(tmp_path / "med.npz", test_images=PIXELS, test_labels=[[1], [0]])
    np.savez(tmp_path / "keras.npz", x_test=PIXELS.astype(float), y_test=np.eye(2)[[1, 0]])
    for name in ("cifar", "stl", "svhn", "med.npz", "keras.npz"):
        samples = open_dataset(tmp_path / name).test
        assert [each.label for each in samples] == (
            ["ant", "zebra"] if name in ("cifar", "stl") else ["1", "0"]
        )
        assert np.array_equal(pixels(samples[1]), (large if name == "stl" else PIXELS)[1])
    np.savez(tmp_path / "scaled.npz", images=PIXELS / 255, labels=[1, 0])
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        open_dataset(tmp_path / "scaled.npz")


def test_tables_of_pixels(tmp_path):
    header = "pixel0,pixel1,pixel2,pixel3"
    files = {"train.csv": f"label,{header}\n7,0,1,2,3\n4,9,8,7,6\n", "test.csv": f"{header}\n1,1,1,1\n"}
    write(tmp_path / "digits", **files)
    write(
        tmp_path / "faces",
        **{"fer2013.csv": "emotion,pixels,Usage\n7,0 1 2 3,Training\n4,9 8 7 6,PublicTest\n"},
    )
    assert read(tmp_path / "digits")[0] == {"train": "train.csv#0=7 train.csv#1=4"}
    assert read(tmp_path / "faces")[0] == {"train": "fer2013.csv#0=7", "test": "fer2013.csv#1=4"}
    for name in ("digits", "faces"):
        assert pixels(open_dataset(tmp_path / name).train[0]).tolist() == [[0, 1], [2, 3]]
