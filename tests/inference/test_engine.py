import io
import itertools
import pickle
import random
import threading
import weakref
from queue import SimpleQueue

import numpy as np
import pytest
from PIL import Image

from cnnreg import Classifier
from cnnreg.errors import ConflictError, InputError
from cnnreg.images import probe
from cnnreg.service.inference.backend import DeviceFaultError, OutOfMemoryError
from cnnreg.service.inference.batches import ImageBatch, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.cpu import SMALL_PHOTO_BATCH, CpuBackend, CpuRunner, PillowDecoder
from cnnreg.service.inference.engine import Engine, Observer
from cnnreg.service.inference.preprocessing import Canvases
from cnnreg.service.inference.scores import best_classes
from cnnreg.service.requests.local import CHUNK_IMAGES, Loaded
from cnnreg.service.requests.operations import Classify, MapScores
from tests.serving import eventually
from tests.support import LABELS, encode, picture, register_broken, register_tiny

PHOTOS = [encode(picture(50 + seed, 60, seed), "JPEG") for seed in range(60)]


@pytest.fixture
def classifier(engine, registry):
    register_tiny(registry)
    return Classifier("tiny", registry=registry, engine=engine, tta="adaptive")


def probabilities(outcomes):
    return np.array([outcome.probabilities for outcome in outcomes])


def test_an_answer_does_not_depend_on_who_shared_its_batches(classifier, tolerance):
    alone = [next(classifier.scores([photo])) for photo in PHOTOS]
    together = list(classifier.scores(PHOTOS))
    assert [each.views for each in together] == [each.views for each in alone]
    assert probabilities(together) == pytest.approx(probabilities(alone), abs=tolerance)


@pytest.mark.parametrize("tta", ["adaptive", "adaptive-dense"])
def test_stages_that_were_cut_across_batches_give_the_same_answers(registry, monkeypatch, tta):
    register_tiny(registry)
    with Engine(CpuBackend(1)) as engine:
        classifier = Classifier("tiny", registry=registry, engine=engine, tta=tta)
        alone = [next(classifier.scores([photo])) for photo in PHOTOS]
        pick = random.Random(0).randint
        monkeypatch.setattr(CpuRunner, "batch_size", lambda _, waiting, *__: pick(1, waiting))
        together = list(classifier.scores(PHOTOS * 10))
    assert max(each.views for each in alone) > 1
    assert [each.views for each in together] == [each.views for each in alone] * 10
    assert probabilities(together) == pytest.approx(probabilities(alone * 10), abs=1e-5)


def test_results_keep_their_values_through_pickling():
    columns = {
        "classes": np.arange(6).reshape(3, 2).T,
        "scores": np.zeros((2, 0), np.float32),
        "unfamiliar": np.array([True, False]),
        "value": np.fromiter([{"a": 1}, (2, 3)], object),
    }
    copy = pickle.loads(pickle.dumps(Results(np.array([4, 1]), columns, {2: InputError("bad")}, last=True)))
    assert (copy.rows.tolist(), copy.last, repr(copy.errors)) == ([4, 1], True, "{2: InputError('bad')}")
    assert list(copy.columns) == list(columns)
    for name, column in columns.items():
        np.testing.assert_array_equal(copy.columns[name], column, strict=True)
        assert copy.columns[name].flags.writeable


def test_each_bad_file_gets_its_own_error_among_good_ones(classifier, tmp_path):
    jpeg, png = encode(picture(200, 200), "JPEG"), encode(picture(200, 200))
    damaged = png[:200] + bytes(50) + png[250:]
    cut = jpeg[: len(jpeg) // 2]
    images = [jpeg, b"", cut, cut + b"\xff\xd9", damaged, b"<html>", tmp_path / "gone", tmp_path, 7, jpeg]
    first, *bad, last = classifier.classify(images)
    causes = [
        "empty",
        "truncated",
        "truncated",
        "corrupt",
        "not an image",
        "No such file",
        "Is a directory",
        "no image",
    ]
    for record, cause in zip(bad, causes, strict=True):
        assert cause in record.error
        assert record.top == []
    assert first.error is last.error is None
    assert first.top[0].index == last.top[0].index


def test_every_form_of_an_image_gives_one_answer(classifier, tmp_path, tolerance):
    image = picture()
    image.save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), encode(image), image, np.asarray(image)]
    assert len(list(classifier.classify(io.BytesIO(encode(image))))) == 1
    records = [*classifier.classify(forms), *(next(classifier.classify(form)) for form in forms)]
    assert [record.source for record in records[:3]] == [str(tmp_path / "a.png")] * 2 + ["#2"]
    best = [record.top[0].probability for record in records]
    assert best == pytest.approx(best[:1] * 10, abs=tolerance)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_jpeg_gives_the_upright_answer(engine, registry, orientation):
    register_tiny(registry)
    to_stored = [None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90"]
    turn = [*to_stored, "TRANSVERSE", "ROTATE_270"][orientation - 1]
    upright, exif = picture(96, 64), Image.Exif()
    exif[0x0112] = orientation
    stored = upright.transpose(Image.Transpose[turn]) if turn else upright
    files = [encode(upright), encode(stored, "JPEG", exif=exif, quality=100, subsampling=0)]
    expected, turned = probabilities(Classifier("tiny", registry=registry, engine=engine).scores(files))
    assert turned == pytest.approx(expected, abs=0.02)


def test_top_is_sorted_and_capped_at_the_number_of_classes(classifier):
    (record,), (scores,) = classifier.classify(PHOTOS[:1], top=100), classifier.scores(PHOTOS[:1])
    assert [each.label for each in record.top] == [LABELS[i] for i in np.argsort(-scores.probabilities)]


def test_an_endless_stream_is_read_only_a_little_ahead(classifier, engine):
    counter = itertools.count()
    next(classifier.scores(PHOTOS[0] for _ in counter))
    assert next(counter) <= engine.backend.capacity.window + CHUNK_IMAGES


def test_scores_that_are_not_finite_are_an_error(engine, registry):
    register_broken(registry, "nan")
    (record,) = Classifier("nan", registry=registry, engine=engine).classify(PHOTOS[:1])
    assert "not finite" in record.error


def test_a_map_has_the_exact_size_and_refuses_what_does_not_fit(engine, registry):
    model = Loaded(engine, MapScores(), [register_tiny(registry)], registry.file)
    maps = [model.run(MapScores(scale), [probe(encode(picture(71, 45)))]) for scale in (None, 90)]
    assert [each.logits.shape for (each,) in maps] == [(7, 4, 10), (7, 15, 28)]
    for size, advice in [((31, 100), "at least 32"), ((2049, 2048), "smaller scale")]:
        with pytest.raises(InputError, match=advice):
            model.run(MapScores(), [probe(encode(Image.new("1", size)))])


def test_images_larger_than_the_pixel_budget_go_through_one_at_a_time(registry):
    register_tiny(registry)
    backend = CpuBackend(2)
    backend.capacity = backend.capacity._replace(pixels=100)
    with Engine(backend) as engine:
        records = Classifier("tiny", registry=registry, engine=engine).classify([*PHOTOS, PHOTOS[0][:-200]])
        assert [record.error is None for record in records] == [True] * len(PHOTOS) + [False]


def start(model, images, deliver, calls=1):
    batch = ImageBatch.of([probe(image) for image in images])
    return model.engine.submit(batch, Classify().reducer(model.models, batch), Caller(calls), deliver)


@pytest.mark.parametrize(("calls", "seconds", "together"), [(1, 1e9, True), (1, 0, False), (60, 1e9, False)])
def test_only_one_callers_quick_answers_wait_for_each_other(registry, monkeypatch, calls, seconds, together):
    monkeypatch.setattr("cnnreg.service.inference.jobs.DELIVERY_SECONDS", seconds)
    with Engine(CpuBackend(1)) as engine:
        model = Loaded(engine, Classify("ten-crop"), [register_tiny(registry)], registry.file)
        start(model, PHOTOS, (deliveries := []).append, calls)
        eventually(lambda: deliveries and deliveries[-1].last)
    assert (len(deliveries) == 1) == together
    assert sorted(row for each in deliveries for row in each.rows) == list(range(len(PHOTOS)))


@pytest.mark.parametrize("top", [1, 5, 32, 33, 99])
def test_the_best_classes_are_a_stable_sorts_and_the_scores_stay_as_they_were(top):
    scores = np.random.default_rng(0).integers(-3, 9, (20, 40)).astype(np.float32)
    before = scores.copy()
    classes, best = best_classes(scores, top)
    assert classes.tolist() == [sorted(range(40), key=lambda at: -row[at])[:top] for row in before]
    assert np.array_equal(best, np.take_along_axis(before, classes, axis=1))
    assert np.array_equal(scores, before)


def test_pixels_are_freed_while_their_job_is_still_held(registry, monkeypatch):
    decode, canvases = PillowDecoder.decode, []

    def watched(*arguments):
        sources, errors = decode(*arguments)
        canvases.extend(weakref.ref(pixels) for source in sources for pixels in source.values())
        return sources, errors

    monkeypatch.setattr(PillowDecoder, "decode", watched)
    with Engine(CpuBackend(1)) as engine:
        model = Loaded(engine, Classify("adaptive"), [register_tiny(registry)], registry.file)
        job = start(model, PHOTOS[:1], lambda _: None)
        assert eventually(lambda: not job.left and [canvas() is None for canvas in canvases] == [True])


class TestTurns:
    """Each decode waits until the test lets it go, so the order doesn't depend on the machine's speed."""

    LARGE = encode(picture(300, 300), "JPEG")

    @pytest.fixture
    def model(self, registry, monkeypatch):
        decode, self.decoded, self.go = PillowDecoder.decode, [], threading.Event()

        def watched(decoder, images, canvases):
            self.decoded += images.sizes[:, 0].tolist()
            self.go.wait()
            return decode(decoder, images, canvases)

        monkeypatch.setattr(PillowDecoder, "decode", watched)
        with Engine(CpuBackend(1)) as engine:
            yield Loaded(engine, Classify("center"), [register_tiny(registry)], registry.file)
            self.go.set()

    def test_a_small_call_is_decoded_before_the_rest_of_a_large_one(self, model):
        large = start(model, [self.LARGE] * 50, lambda _: None)
        eventually(lambda: self.decoded)
        start(model, [encode(picture(299, 299), "JPEG")], lambda _: None)
        self.go.set()
        eventually(lambda: not large.left)
        assert self.decoded.index(299) <= 2 * SMALL_PHOTO_BATCH

    @pytest.mark.parametrize(("calls", "most"), [(1, 2), (4, 4)])
    def test_one_calls_images_are_spread_over_the_cores_but_a_group_is_not(self, registry, calls, most):
        class Sizes(Observer):
            def batch(self, stage, model, size, waited, took):
                seen.put((stage, size))

        with Engine(CpuBackend(2), Sizes()) as engine:
            seen, images = SimpleQueue(), ImageBatch.of([probe(self.LARGE)] * 4)
            model = Classify("center").load(engine, register_tiny(registry), registry.file)
            job = engine.submit(
                images, Classify("center").reducer([model], images), Caller(calls), lambda _: None
            )
            eventually(lambda: not job.left)
        steps = [seen.get() for _ in range(seen.qsize())]
        assert max(size for stage, size in steps if stage == "decode") == most

    def test_a_cancelled_call_decodes_no_more_and_still_reports_its_end(self, model):
        job = start(model, [self.LARGE] * 50, (arrivals := SimpleQueue()).put)
        eventually(lambda: self.decoded)
        job.cancel()
        assert arrivals.empty()  # the images under way may still be read
        self.go.set()
        assert arrivals.get(timeout=30).last
        assert len(self.decoded) == SMALL_PHOTO_BATCH


def test_an_unexpected_exception_fails_only_the_image_that_raised_it(registry, monkeypatch):
    def failing(data, *others):
        if data == PHOTOS[7]:
            raise ZeroDivisionError
        return Canvases(data, *others)

    register_tiny(registry)
    monkeypatch.setattr("cnnreg.service.inference.cpu.Canvases", failing)
    with Classifier("tiny", registry=registry, device="cpu") as classifier:
        errors = {place: each.error for place, each in enumerate(classifier.classify(PHOTOS)) if each.error}
    assert errors == {7: "the engine failed: ZeroDivisionError"}


def test_a_closed_classifier_says_so(registry):
    register_tiny(registry)
    with Classifier("tiny", registry=registry, device="cpu") as classifier:
        records = classifier.classify(PHOTOS)
    with pytest.raises(ConflictError, match="closed"):
        list(records)


class TestDeviceTrouble:
    """No CPU runs out of memory or faults on demand, so these raise what a GPU would."""

    @pytest.fixture
    def classifier(self, registry):
        register_tiny(registry)
        with Classifier("tiny", registry=registry, tta="ten-crop", device="cpu") as classifier:
            yield classifier

    def test_a_batch_that_does_not_fit_is_split(self, classifier, monkeypatch):
        expected, run, refused = probabilities(classifier.scores(PHOTOS)), CpuRunner.run, []

        def cramped(runner, sources, views, outputs):
            if len(views) > 1:
                refused.append(len(views))
                raise OutOfMemoryError("no room")
            return run(runner, sources, views, outputs)

        monkeypatch.setattr(CpuRunner, "run", cramped)
        assert probabilities(classifier.scores(PHOTOS)) == pytest.approx(expected, abs=1e-5)
        assert refused

    @pytest.mark.parametrize("trouble", [DeviceFaultError, OutOfMemoryError])
    def test_lasting_trouble_is_raised_and_not_blamed_on_an_image(self, classifier, monkeypatch, trouble):
        def broken(*_):
            raise trouble("the GPU")

        monkeypatch.setattr(CpuRunner, "run", broken)
        with pytest.raises(trouble):
            list(classifier.classify(PHOTOS))
