import json

import pytest

from cnnreg.converters.labels import class_names, imagenet_labels, read_labels
from cnnreg.errors import InputError

NAMES = ("ant", "sea lion", "cow, dairy")


def read(tmp_path, filename, content):
    (tmp_path / filename).write_text(content, "utf-8", newline="")
    return read_labels(tmp_path / filename)


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("l.txt", "0 ant\n1 sea lion\n2 cow, dairy\n"),
        ("l.txt", "2,cow, dairy\r\n0,ant\r\n\r\n1,sea lion"),
        ("l.txt", "1\tsea lion\n0\tant\n2\tcow, dairy\n"),
        ("l.txt", "0:ant\n1: sea lion\n2 : cow, dairy\n"),
        ("l.txt", "1. ant\n2. sea lion\n3. cow, dairy\n"),
        ("l.txt", "1 001.ant\n2 002.sea lion\n3 003.cow, dairy\n"),
        ("l.txt", "{0: 'ant',\n 1: 'sea lion',\n 2: \"cow, dairy\"}"),
        ("l.txt", "sea lion 1\nant 0\ncow, dairy 2\n"),
        ("l.txt", "Animals\n\n00 ant\n01 sea lion\n02 cow, dairy\n"),
        ("l.txt", "# outputs\nant\nsea lion\ncow, dairy\n"),
        ("l.csv", '2.0e+00,"cow, dairy"\n0.0e+00,ant\n1.0e+00,sea\xa0lion\n'),
        ("l.csv", 'ant,0\n"cow, dairy",2\nsea lion,1\n'),
        ("l.csv", 'ClassId,Name\n2,"cow, dairy"\n0,ant\n1,sea lion\n'),
        ("l.csv", "Nr;Tier\n1;ant\n2;sea lion\n3;cow, dairy\n"),
        ("l.csv", 'My classes,,\nindex,mid,display_name\n0,/m/1,ant\n1,/m/2,sea lion\n2,/m/3,"cow, dairy"\n'),
        ("l.csv", ',label\n1,sea lion\n0,ant\n2,"cow, dairy"\n'),
        ("l.csv", 'label\nant\nsea lion\n"cow, dairy"\n'),
        ("config.json", '{"hidden_size": 8, "id2label": {"2": "cow, dairy", "0": "ant", "1": "sea lion"}}'),
        ("config.json", '{"label2id": {"cow, dairy": "2", "ant": "0", "sea lion": "1"}}'),
        ("config.json", json.dumps({"num_classes": 3, "label_names": NAMES, "pretrained_cfg": {}})),
        ("l.json", json.dumps({"categories": [{"id": at, "name": NAMES[at]} for at in (2, 0, 1)]})),
        ("data.yaml", "nc: 3\nnames:\n  1: sea lion\n  0: ant\n  2: cow, dairy\n"),
    ],
)
def test_a_classs_number_gives_its_place(tmp_path, filename, content):
    assert read(tmp_path, filename, content) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("10 cents", "20 cents", "1 euro"),
        ("1 star", "2 stars", "3 stars"),
        ("Type 1", "Type 2"),
        ("Boeing 737", "Airbus 320"),
        ("3", "1", "2"),
        ("0-9", "10-19", "20-29"),
        ("0.5", "1.5", "2.5"),
        ("label", "name", "price tag"),
        ("no", "yes"),
    ],
)
def test_numbers_within_names_stay(tmp_path, names):
    assert read(tmp_path, "l.txt", "\n".join(names)) == names


def test_yamls_words_for_truth_are_names(tmp_path):
    assert read(tmp_path, "data.yaml", "names: [no, yes, 010]") == ("no", "yes", "010")


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("l.txt", "0 ant\n1 bee\n3 cow\n", "has no class 2"),
        ("l.txt", "0 ant\n1 bee\n1 cow\n", "number 1 to both 'bee' and 'cow'"),
        ("l.txt", "0 ant\n1 bee\ncow\n", "but not 'cow'"),
        ("l.txt", "other\n1 bee\n2 cow\n", "but not 'other'"),
        ("l.csv", "id,name\n0,ant\n,bee\n2,cow\n", "numbers only some"),
        ("l.csv", "id,name\n0,ant\n1,\n2,cow\n", "no name for class 1"),
        ("config.json", '{"architecture": "resnet18", "num_classes": 3}', "names no classes"),
        ("config.json", '{"hidden_size": 8, "num_labels": 3}', "has no class 0"),
        ("l.json", '{"0": "ant",', "can't be read"),
    ],
)
def test_doubtful_numbering_is_refused(tmp_path, filename, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, filename, content)


def test_imagenets_long_names_become_the_shipped_ones(shared_data):
    lines = (shared_data / "imagenet/synsets.txt").read_text().splitlines()
    names = [line.split(" ", 1)[1] for line in lines]
    assert class_names(names) == imagenet_labels()
    assert class_names(names[::-1])[-1] == "tench, Tinca tinca"
