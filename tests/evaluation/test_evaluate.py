import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics
from sklearn.calibration import calibration_curve

from cnnreg.cli.main import cli
from cnnreg.converters.quantization import quantize
from cnnreg.datasets import open_dataset
from cnnreg.datasets.seen import SEEN, save_seen
from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.classifier import Classifier
from cnnreg.service.evaluation import compare, evaluate
from cnnreg.service.evaluation.report import write_report
from tests.support import LABELS, cnnreg, json_lines, picture, register_broken, register_tiny

COUNT = 42


@pytest.fixture
def registry(tmp_path):
    registry = Registry(tmp_path / "registry")
    register_tiny(registry)
    return registry


@pytest.fixture
def data(tmp_path):
    """Without an "ant" folder, so that the order of the folders is not the model's."""
    for seed in range(COUNT):
        folder = tmp_path / "animals" / LABELS[1 + seed % 6]
        folder.mkdir(parents=True, exist_ok=True)
        picture(seed=seed).save(folder / f"{seed}.png")
    return tmp_path / "animals"


def hits(registry, reference, data, tta, top=1):
    """Which files `classify` gets right, judged by the names in its records."""
    files = sorted(data.glob("*/*.png"))
    with Classifier(reference, registry=registry, tta=tta) as classifier:
        records = list(classifier.classify(files, top))
    return {
        f for f, record in zip(files, records, strict=True) if f.parent.name in [p.label for p in record.top]
    }


def register_trained_on(registry, samples, tmp_path):
    tiny = registry.resolve("tiny:1")
    save_seen((sample.digest() for sample in samples), tmp_path / SEEN)
    files = {CLASSIFIER: registry.file(tiny, CLASSIFIER), SEEN: tmp_path / SEEN}
    return registry.register("tiny", tiny.manifest, files)


def test_figures_agree_with_classify(registry, data):
    results = evaluate(registry, "tiny", data, ["ten-crop", "multi-scale"]).results
    assert [(result.tta, result.views) for result in results] == [
        ("center", 1),
        ("ten-crop", 10),
        ("multi-scale", 6),
    ]
    centre = hits(registry, "tiny", data, "center")
    for result in results:
        right = hits(registry, "tiny", data, result.tta)
        assert result.top1 == len(right) / COUNT
        assert result.top5 == len(hits(registry, "tiny", data, result.tta, 5)) / COUNT
        assert (result.fixed, result.broke) == (len(right - centre), len(centre - right))
    assert results[1].fixed + results[1].broke > 0


def test_figures_by_class_are_scikit_learns_on_classifys_records(registry, data):
    for file in sorted((data / "cat").iterdir())[2:]:
        file.unlink()
    files = sorted(data.glob("*/*.png"))
    with Classifier("tiny", registry=registry) as classifier:
        tops = [record.top[0] for record in classifier.classify(files)]
    truth, answers = [file.parent.name for file in files], [top.label for top in tops]
    (result,) = evaluate(registry, "tiny", data).results
    labels = [each.label for each in result.classes]
    assert result.matrix() == metrics.confusion_matrix(truth, answers, labels=labels).tolist()
    assert result.balanced_accuracy == pytest.approx(
        metrics.recall_score(truth, answers, labels=sorted(set(truth)), average="macro")
    )
    for row in result.coverage:
        assert row.coverage == np.mean([top.probability >= row.threshold for top in tops])


def test_top_5_and_the_calibration_error_are_scikit_learns(registry, data):
    files = sorted(data.glob("*/*.png"))
    with Classifier("tiny", registry=registry) as classifier:
        scores = np.stack([each.probabilities for each in classifier.scores(map(Path.read_bytes, files))])
    truth, classes = [LABELS.index(file.parent.name) for file in files], range(len(LABELS))
    (result,) = evaluate(registry, "tiny", data).results
    for k, found in [(1, result.top1), (5, result.top5)]:
        assert found == pytest.approx(metrics.top_k_accuracy_score(truth, scores, k=k, labels=classes))
    accuracy, stated = calibration_curve(
        scores.argmax(1) == truth, scores.max(1), n_bins=15, strategy="uniform"
    )
    sizes = np.histogram(scores.max(1), 15, (0, 1))[0]
    expected = np.average(np.abs(accuracy - stated), weights=sizes[sizes > 0])
    assert result.calibration_error == pytest.approx(expected, abs=1e-5)


def test_images_of_no_class_change_no_other_figure(registry, data, tmp_path):
    (before,), remarks = evaluate(registry, "tiny", data).results, []
    for seed, folder in enumerate([data / "_none", tmp_path / "others"], 100):
        folder.mkdir()
        picture(seed=seed).save(folder / "other.png")
    (after,) = evaluate(registry, "tiny", data, no_class=tmp_path / "others", remark=remarks.append).results
    assert (after.images, after.confusion) == (COUNT, before.confusion)
    assert (before.no_class, after.no_class.images, after.no_class.unfamiliar) == (None, 2, None)
    assert "can't flag" in remarks[-1]


def test_two_versions_are_compared_on_the_same_images(registry, data):
    current, candidate = registry.resolve("tiny"), register_tiny(registry, seed=3)
    before, after = (hits(registry, str(version), data, "center") for version in (current, candidate))
    comparison = compare(registry, candidate, current, data)
    assert (comparison.fixed, comparison.broke) == (len(after - before), len(before - after)) != (0, 0)
    assert (comparison.candidate_top1, comparison.current_top1) == (len(after) / COUNT, len(before) / COUNT)


def test_compared_versions_may_order_their_classes_differently(registry, data):
    current, other = registry.resolve("tiny"), register_tiny(registry, "other", labels=LABELS[::-1])
    before, after = (hits(registry, str(version), data, "center") for version in (current, other))
    for each in compare(registry, other, current, data).classes:
        expected = [sum(file.parent.name == each.label for file in files) for files in (before, after)]
        assert [each.current_right, each.candidate_right] == expected


def test_another_spelling_is_no_difference_in_the_report(registry, data, tmp_path):
    register_tiny(registry, "loud", labels=[label.upper() for label in LABELS])
    options = [data, "--registry", tmp_path / "registry", "--report", tmp_path / "page.html"]
    CliRunner().invoke(cli, ["compare", "tiny", "loud", *map(str, options)], catch_exceptions=False)
    assert "No differences" in Page(tmp_path / "page.html").text


def test_images_that_the_model_fails_on_are_not_skipped(registry, data):
    with pytest.raises(CnnregError, match=r"failed on .* not finite"):
        compare(registry, register_broken(registry), registry.resolve("tiny"), data)


def test_training_images_are_left_out_under_any_name(registry, data, tmp_path):
    trained = register_trained_on(registry, open_dataset(data).train[:10], tmp_path)
    quantize(registry, str(trained), data, min_agreement=0)
    first = Path(open_dataset(data).train[0].source)
    shutil.copy(first, first.with_name("renamed.png"))

    for reference in ("tiny:2", "tiny-int8", "tiny:1+tiny:2"):
        remarks = []
        (result,) = evaluate(registry, reference, data, remark=remarks.append).results
        assert (result.images, result.trained_on) == (COUNT - 10, 11)
        assert "leaving out 11 of 43" in remarks[0]
    assert compare(registry, registry.resolve("tiny:1"), trained, data).images == COUNT - 10


def test_nothing_is_reported_from_training_images_alone(registry, data, tmp_path):
    register_trained_on(registry, open_dataset(data).train, tmp_path)
    with pytest.raises(InputError, match="trained on every image"):
        evaluate(registry, "tiny", data)


def test_refusals(registry, data):
    with pytest.raises(UsageError, match="offset pooling"):
        evaluate(registry, "tiny", data, ["ten-crop", "overfeat"])
    with pytest.raises(UsageError, match="--scales needs"):
        evaluate(registry, "tiny", data, ["ten-crop"], scales=[48])
    for file in data.glob("*/*"):
        file.write_bytes(b"no image")
    with pytest.raises(InputError, match=r"no image of .* can be used"):
        evaluate(registry, "tiny", data)
    (data / "cat").rename(data / "wolf")
    with pytest.raises(InputError, match="lacks: 'wolf'"):
        evaluate(registry, "tiny", data)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_text_as_text(registry, data, tmp_path):
    markup = "<script>alert(1)"
    register_tiny(registry, "odd", labels=(*LABELS[:-1], markup))
    (data / "gnu").rename(data / markup)
    for file in data.glob("*/*"):
        file.rename(file.with_name(f'"><b>{file.name}'))
    evaluation = evaluate(registry, "odd", data)
    write_report(evaluation, tmp_path / "report.html")

    page = Page(tmp_path / "report.html")
    assert markup in page.text
    assert str(tmp_path) not in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    chart, *thumbnails = (attributes for tag, attributes in page.tags if tag == "img")
    assert chart["src"].startswith("data:image/svg+xml")

    with Classifier("odd", registry=registry) as classifier:
        files = list(data.glob("*/*"))
        answers = zip(files, (record.top[0] for record in classifier.classify(files)), strict=True)
        _, worst = max((top.probability, file) for file, top in answers if top.label != file.parent.name)
    assert thumbnails[0]["alt"] == worst.name
    shown = Image.open(io.BytesIO(base64.b64decode(thumbnails[0]["src"].partition(",")[2])))
    assert np.abs(np.int16(shown) - np.int16(Image.open(worst).resize(shown.size))).mean() < 4


def test_the_command_prints_attaches_and_lists_unreadable_files(registry, data, tmp_path):
    (data / "cat" / "broken.jpg").write_bytes(b"\xff\xd8 not really")
    common = ("--registry", tmp_path / "registry")
    options = ("--tta", "dense", "--scales", "48", "--json", "--report", tmp_path / "page.html")
    done = cnnreg("evaluate", "tiny", data, *options, *common, expect=3)
    centre, dense = json_lines(done.stdout)
    assert (centre["images"], centre["unreadable"], dense["scales"]) == (COUNT, 1, [48])
    assert done.stderr.count("broken.jpg") == 1
    assert [found.result for found in registry.attachments(registry.resolve("tiny"))] == [centre, dense]
    assert "dense" in cnnreg("show", "tiny", *common).stdout
    assert "can't be read: 1" in Page(tmp_path / "page.html").text

    (data / "cat" / "broken.jpg").unlink()
    printed = cnnreg("evaluate", "tiny", data, *common).stdout
    assert all(f"{centre[figure]:.2%}" in printed for figure in ("top1", "balanced_accuracy", "majority"))
    assert all(heading in printed for heading in ("RECALL", "PRECISION", "AS #6", "COVERAGE"))
    refused = cnnreg("evaluate", "tiny", data, "--report", tmp_path / "labels.csv", *common, expect=2)
    assert ".html" in refused.stderr


def test_of_many_classes_the_worst_are_shown(registry, tmp_path):
    labels = [f"class{number}" for number in range(30)]
    register_tiny(registry, "many", labels=labels)
    for seed, label in enumerate(labels):
        (tmp_path / "many" / label).mkdir(parents=True)
        picture(seed=seed).save(tmp_path / "many" / label / "image.png")
    options = ["--registry", tmp_path / "registry", "--report", tmp_path / "page.html"]
    done = CliRunner().invoke(cli, ["evaluate", "many", *map(str, [tmp_path / "many", *options])])
    assert "WORST 12 CLASSES" in done.stdout
    assert done.stdout.count("\nclass") == 12
    page = Page(tmp_path / "page.html")
    assert "Worst classes" in page.text
    assert "Confusion matrix" not in page.text


def test_compare_prints_its_verdict_shows_the_differences_and_changes_nothing(registry, data, tmp_path):
    candidate = register_tiny(registry, seed=3)
    before, after = (hits(registry, reference, data, "center") for reference in ("tiny:1", "tiny:2"))
    options = [str(data), "--registry", str(tmp_path / "registry"), "--report", str(tmp_path / "page.html")]
    for first, second, gain in [(1, 2, len(after) - len(before)), (2, 1, len(before) - len(after))]:
        done = CliRunner().invoke(cli, ["compare", f"tiny:{first}", f"tiny:{second}", *options])
        assert ("worse than" in done.stdout) == (gain < 0)
        assert "too small to tell" in done.stderr
    shown = {attributes["alt"] for tag, attributes in Page(tmp_path / "page.html").tags if tag == "img"}
    assert shown >= {file.name for file in before ^ after} != set()
    assert not shown & {file.name for file in before & after}
    assert not registry.attachments(candidate)
