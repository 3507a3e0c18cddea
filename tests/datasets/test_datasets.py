import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cnnreg.converters.labels import imagenet_labels, imagenet_synsets
from cnnreg.datasets import Sample, class_names, match_classes, open_dataset, open_images, split
from cnnreg.errors import InputError, NotFoundError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(samples):
    return [(Path(sample.source).name, sample.label) for sample in samples]


def labelled(*labels):
    return [Sample(f"{at}.jpg", label) for at, label in enumerate(labels)]


def write_idx(path, array):
    content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_class_folders_pass_over_clutter_and_loops(tmp_path):
    touch(tmp_path, "dog/2019/b.JPG", "cat/a.png", "cat/._a.png", "cat/Thumbs.db", "__MACOSX/cat/x.png")
    (tmp_path / "dog/2019/again").symlink_to(tmp_path / "dog")
    assert listed(open_dataset(tmp_path).for_evaluation) == [("a.png", "cat"), ("b.JPG", "dog")]


def test_divided_folders(tmp_path):
    touch(tmp_path, "Train/cat/a.jpg", "valid/cat/b.jpg", "test/cat/c.jpg", "notes/readme.txt")
    data = open_dataset(tmp_path)
    assert listed(data.train + data.val + data.test) == [(f"{name}.jpg", "cat") for name in "abc"]
    assert data.for_evaluation == data.test


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/steam/a.jpg", "bus/b.jpg")
    assert class_names(open_dataset(tmp_path).train) == ("bus", "train")
    touch(
        tmp_path,
        "train/diesel/c.jpg",
        "train/f.jpg",
        "bullet_train/d.jpg",
        "test_tube/e.jpg",
        "test/notes.txt",
    )
    assert class_names(open_dataset(tmp_path).train) == ("bullet_train", "bus", "test_tube", "train")


def test_what_may_be_a_class_or_a_split_is_refused(tmp_path):
    touch(tmp_path, "train/steam/a.jpg", "train/diesel/b.jpg", "bus/c.jpg")
    with pytest.raises(InputError, match="seems to be divided"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "file,class\ni/a.jpg,cat\ni/b.jpg,dog\n",
        "Label;Size;Image\r\ncat;1,5;i\\a.jpg\r\ndog;2;i\\b.jpg\r\n",
        "Datei,Tier\ni/a.jpg,cat\ni/b.jpg,dog\n",
        "i/a.jpg cat\ni/b.jpg dog\n",
    ],
)
def test_a_csv_or_the_folder_that_holds_it(tmp_path, text):
    touch(tmp_path, "i/a.jpg", "i/b.jpg")
    (tmp_path / "labels.csv").write_text(text)
    expected = [Sample(f"{tmp_path}/i/a.jpg", "cat"), Sample(f"{tmp_path}/i/b.jpg", "dog")]
    assert open_dataset(tmp_path / "labels.csv").train == open_dataset(tmp_path).train == expected


def test_a_csv_may_state_the_split(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "labels.csv").write_text("file,class,split\na.jpg,cat,Train\nb.jpg,cat,val\n")
    data = open_dataset(tmp_path)
    assert (listed(data.train), listed(data.val)) == ([("a.jpg", "cat")], [("b.jpg", "cat")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\na.jpg,cat\nb.jpg,\n", "line 3 has no class"),
        ("file,class\na.jpg,cat, tabby\n", "line 2 has more cells"),
        ("file,x,y\na.jpg,cat,7\n", "which of 'cat', '7' is the class"),
        ("file,class\na.jpg,3\nTotal,3\n", "line 3: 'Total' is not an image"),
        ("file,class\n", "holds no labelled images"),
    ],
)
def test_a_doubtful_csv_is_refused(tmp_path, text, message):
    touch(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_idx_files(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 5, 7), dtype=np.uint8)
    for part, suffix in [("train", ""), ("t10k", ".gz")]:
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", np.uint8([10, 2, 2]))
    data = open_dataset(tmp_path)
    assert class_names(data.train) == ("2", "10")
    np.testing.assert_array_equal(Image.open(io.BytesIO(data.test[1].read())), images[1])

    file = tmp_path / "train-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        open_dataset(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(NotFoundError, match="has no labels"):
        open_dataset(tmp_path)


def test_unlabelled_folders_serve_only_where_no_classes_are_needed(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg")
    assert len(open_images(tmp_path)) == 2
    with pytest.raises(InputError, match="no labelled images"):
        open_dataset(tmp_path)


def test_imagenet_by_index_synset_and_name(shared_data):
    lines = (shared_data / "imagenet/synsets.txt").read_text().splitlines()
    synsets, labels = zip(*(line.split(" ", 1) for line in lines), strict=True)
    samples = open_dataset(shared_data / "imagenet").for_evaluation
    assert len(samples) == 500
    assert match_classes(samples[:2], labels, synsets) == [65, 970]
    spellings = labelled("n01443537", "n01443537-goldfish", "Goldfish", "goldfish, Carassius auratus", "1.0")
    assert match_classes(spellings, labels, synsets) == [1] * 5
    with pytest.raises(InputError, match="134 or 517"):
        match_classes(labelled("crane"), labels, synsets)


def test_imagenets_full_names_find_the_shipped_labels(shared_data):
    lines = (shared_data / "imagenet/synsets.txt").read_text().splitlines()
    names = {at: line.split(" ", 1)[1] for at, line in enumerate(lines) if not line.endswith(" crane")}
    assert match_classes(labelled(*names.values()), imagenet_labels(), imagenet_synsets()) == list(names)


def test_imagenets_namesakes_are_kept_apart():
    model = imagenet_labels(), imagenet_synsets()
    names = labelled("maillot", "maillot, tank suit", "cardigan", "Cardigan, Cardigan Welsh corgi", "Tiger")
    assert match_classes(names, *model) == [638, 639, 474, 264, 292]
    with pytest.raises(InputError, match="264 or 474"):
        match_classes(labelled("Cardigan"), *model)


def test_classes_match_by_name_whatever_the_order():
    assert match_classes(labelled("Sea_lion", "cafe\u0301"), ["café", "ant", "sea lion"]) == [2, 0]
    assert class_names(labelled("dog", "Cat", "cat", "cat")) == ("cat", "dog")
    with pytest.raises(InputError, match="lacks: 'wolf', '2'"):
        match_classes(labelled("cat", "wolf", "2"), ["cat", "dog"])


def test_numbers_are_names_where_the_labels_are_numbers():
    assert match_classes(labelled("1", "03"), ["1", "2", "3"]) == [0, 2]
    with pytest.raises(InputError, match="lacks: '0'"):
        match_classes(labelled("0"), ["1", "2", "3"])


@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc"))))
def test_a_split_keeps_identical_files_together(pairs):
    digests, classes = [digest for digest, _ in pairs], [kind for _, kind in pairs]
    kept, held_out = split(digests, classes, 0.3)
    assert sorted(kept + held_out) == list(range(len(pairs)))
    assert not {digests[at] for at in kept} & {digests[at] for at in held_out}


def test_a_split_takes_its_share_of_each_class():
    classes = ["many"] * 50 + ["two"] * 2 + ["one"]
    _, held_out = split(range(len(classes)), classes, 0.2)
    assert [classes[at] for at in held_out] == ["many"] * 10 + ["two"]


def test_an_alphabets_capitals_are_not_merged_with_its_small_letters():
    assert class_names(labelled("B", "a", "1")) == ("1", "a", "B")
    with pytest.raises(InputError, match="'A' and 'a' would be one class"):
        class_names(labelled("A", "B", "a"))
