"""`cnnreg explain`. Most cases run in this process, as each new one would import torch and matplotlib."""

import base64
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import click
import matplotlib
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from cnnreg.cli.main import cli
from cnnreg.errors import CnnregError
from cnnreg.explain import drawing
from cnnreg.explain.explanation import Explanation
from cnnreg.registry import Registry
from tests.support import cnnreg, picture, register_tiny

MARKUP = "<b>$\\frac{&\x1b猫$"  # not valid mathtext either


@pytest.fixture
def explain(registry, folder, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNNREG_REGISTRY", str(folder / "registry"))
    picture().save("cat.png")
    Path("photos").symlink_to(photos)
    Path("epochs").symlink_to(folder / "epochs")

    def run(line, *more):
        arguments = ["explain", *line.split(), *more, "--json"]
        done = CliRunner().invoke(cli, arguments, standalone_mode=False, catch_exceptions=False)
        return json.loads(done.stdout)

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("map taught cat.png --class b --scale 64", "cat-map.png"),
        ("occlusion foreign cat.png --side 16 --step 8 -o covered.webp", "covered.webp"),
        ("filters residual", "residual-filters.png"),
        ("activations residual cat.png --layer layer2 --maps 0-2,9", "cat-activations.png"),
        ("deconv taught cat.png --layer conv1", "cat-deconv.png"),
        ("top9 taught photos --maps 5 --limit 10", "taught-top9.png"),
        ("evolution taught photos --keep-epochs epochs --maps 1", "taught-evolution.png"),
        ("responses residual taught photos", "residual-responses.png"),
        ("curves taught --output curves.JPG", "curves.JPG"),
    ],
)
def test_each_kind_writes_a_picture(explain, line, output):
    result = explain(line)
    assert (result["kind"], result["output"]) == (line.split()[0], output)
    assert np.array(Image.open(output))[100:].std() > 10  # more than a heading


def test_the_kinds_are_not_commands_of_their_own():
    assert set(cli.commands).isdisjoint(cli.commands["explain"].commands)


def test_a_default_name_replaces_nothing(explain):
    Path("taught-curves.png").write_text("mine")
    assert explain("curves taught")["output"] == "taught-curves-2.png"
    assert Path("taught-curves.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("map taught cat.png -o ./cat.png", "is the photo itself"),
        ("map taught cat.png -o map.txt", "names a picture file"),
        ("map taught cat.png -o nowhere/map.png", "no folder 'nowhere'"),
        ("map taught dog.png", "'dog.png': the file can't be read"),
        ("map taught epochs/run.json", "'epochs/run.json': .*image"),
        ("map taught cat.png --scale 5000", "takes 32 to 1024"),
        ("map taught cat.png --class c", r"such as 'a' \(0\), 'b' \(1\)"),
        ("map taught+taught cat.png", "does not name one model"),
        ("filters foreign", "foreign:1 is imported and has no torch weights"),
        ("activations taught cat.png --maps 3-1", "not a list of maps"),
        ("activations taught cat.png --maps 0-999999999", "64 maps at most"),
        ("top9 taught epochs", "holds no images"),
        ("evolution residual photos --keep-epochs epochs", "evolution needs a sequential network"),
        ("report foreign", "give an IMAGE"),
        ("report taught cat.png --layer conv9", "the main ones are"),
        ("report taught cat.png --keep-epochs photos", "holds no epochs"),
        ("report taught -o cat.png", "ends in .html"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(explain, line, message):
    before = Path("cat.png").read_bytes()
    with pytest.raises((CnnregError, click.UsageError), match=message):
        explain(line)
    assert sorted(path.name for path in Path().iterdir()) == ["cat.png", "epochs", "photos"]
    assert Path("cat.png").read_bytes() == before


def test_a_picture_too_tall_for_its_format_replaces_nothing(tmp_path):
    (output := tmp_path / "old.webp").write_text("mine")
    with pytest.raises(CnnregError, match="too many for WebP"):
        Explanation("evolution", "", "", Image.new("RGB", (990, 16_383)), {}).save(output)
    assert output.read_text() == "mine"


def test_a_report_holds_every_kind_and_needs_no_other_file(explain):
    result = explain("report taught cat.png --data photos --keep-epochs epochs")
    assert set(result["shown"]) == set(cli.commands["explain"].commands) - {"report"}
    assert result["left_out"] == {}
    links = [
        value
        for _, tag in Page(result["output"]).tags
        for key, value in tag.items()
        if key in ("src", "href")
    ]
    assert len(links) == 9
    for link in links:
        assert (
            Image.open(io.BytesIO(base64.b64decode(link.removeprefix("data:image/jpeg;base64,")))).width > 900
        )


def test_a_report_says_what_it_left_out(explain):
    result = explain("report residual")
    assert result["shown"] == ["filters"]
    assert result["left_out"]["top9"] == "needs --data"
    assert "residual:1 has no training curves" in Page(result["output"]).text


def test_a_photo_too_long_for_one_kind_still_gets_the_others(explain):
    picture(300, 32).save("long.png")
    result = explain("report taught long.png")
    assert result["shown"] == ["map", "occlusion", "filters", "curves"]
    assert "over 8:1" in result["left_out"]["deconv"]


def test_labels_and_file_names_stay_text_and_torch_stays_out(tmp_path):
    register_tiny(Registry(tmp_path), labels=(f"_{MARKUP}", f"{MARKUP}2"), kind="imported")
    (tmp_path / "secret").mkdir()
    picture().save(photo := tmp_path / "secret" / f"{MARKUP}.png")
    arguments = ["explain", "report", "tiny", photo, "--class", "0", "--registry", tmp_path]
    program = [sys.executable, "-X", "importtime", "-m", "cnnreg", *arguments]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported
    assert "torch" not in imported
    assert "Warning" not in done.stderr

    page = Page(tmp_path / done.stdout.strip())
    assert page.text.count(f"“_{MARKUP}” in {MARKUP}.png") == 2
    assert "b" not in dict(page.tags)
    assert "secret" not in page.text


def test_dollar_signs_are_drawn_whatever_the_users_matplotlibrc_says():
    def drawn(title):
        return np.array(drawing.titled(Image.new("RGB", (990, 1), "white"), title, MARKUP))

    def right_edge(pixels):
        return (pixels[:40] < 200).any(axis=(0, 2)).nonzero()[0].max()

    with matplotlib.rc_context({"text.usetex": True, "figure.dpi": 20}):
        assert right_edge(drawn("$xxxx$")) > right_edge(drawn("$xxxx")) > right_edge(drawn("xxxx"))


def test_a_refusal_is_one_line(registry, folder, tmp_path):
    done = cnnreg("explain", "curves", "foreign", "--registry", folder / "registry", expect=1, cwd=tmp_path)
    assert done.stderr == "Error: foreign:1 has no training curves; only versions from `cnnreg train` do\n"
