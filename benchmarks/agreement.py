"""`python -m benchmarks.agreement`: how often each adaptive protocol keeps its full form's top class, at what
cost, and a chart of accuracy against speed for them all."""

import csv
import hashlib
import math
import time
from pathlib import Path

import click
import numpy as np

from benchmarks import common
from cnnreg import Classifier
from cnnreg.service.inference import protocols
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.voting import VotingModel
from cnnreg.service.tuning.fitting import lower_bound
from cnnreg.service.tuning.traces import ReplayedAnswers, Traces, trace

ADAPTIVE = [name for name, protocol in protocols.PROTOCOLS.items() if protocol.stops_early]
TIMED_CROPS = 140  # the work on which a protocol is timed: about five seconds with ResNet-18


def kept_traces(folder, engine, model, photos, enough):
    """Tracing takes long, so each photo's trace is kept, by all that it depends on."""
    views = [each.sample().tolist() for each in model.protocol.passes]
    recipe = repr((model.version.manifest.files, views, model.votes(1), enough)).encode()
    paths = [folder / f"{hashlib.sha256(recipe + photo).hexdigest()}.npz" for photo in photos]
    missing = {path: photo for path, photo in zip(paths, photos, strict=True) if not path.exists()}
    folder.mkdir(parents=True, exist_ok=True)
    for path, traced in zip(missing, trace(engine, model, missing.values(), enough), strict=True):
        np.savez(path, **traced._asdict())
    return Traces.join(Traces(**np.load(path)) for path in paths)


def held_out_agreement(traced):
    """Each half of the photos stops at the least threshold that keeps every class of the other half."""
    halves = [traced.take(slice(first, None, 2)) for first in (0, 1)]
    kept = [
        checked.stopped(fitted.safe_thresholds().max()).classes == checked.in_full().classes
        for fitted, checked in (halves, halves[::-1])
    ]
    return np.concatenate(kept).mean()


def images_per_second(classifier, photos, work):
    """Of one core: the processor time for a crop's worth of work on the first photos, times the mean work."""
    count = 1 + min(np.searchsorted(work.cumsum(), TIMED_CROPS), len(work) - 1)
    started = time.process_time()
    list(classifier.classify(photos[:count]))
    return work[:count].sum() / (time.process_time() - started) / work.mean()


def draw(path, title, points):
    from matplotlib.figure import Figure

    axes = (figure := Figure((8, 4.5), layout="constrained")).subplots()
    for place, (name, (speed, accuracy)) in enumerate(
        each for each in points.items() if each[0] not in ADAPTIVE
    ):
        colour = f"C{place}"
        axes.plot(speed, accuracy, "o", color=colour, label=name)
        for early in (points[each] for each in points if protocols.named(each).full == name):
            axes.plot([speed, early[0]], [accuracy, early[1]], ":", color=colour)
            axes.plot(*early, "o", color=colour, markerfacecolor="white")
    axes.plot([], [], "o", color="grey", markerfacecolor="white", label="adaptive (top class only)")
    axes.set(xscale="log", xlabel="Images/s on one core", ylabel="Top-1 accuracy, %", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


@click.command()
@common.registry_option
@common.images_option
@click.option("--tta", type=click.Choice(ADAPTIVE), multiple=True, default=ADAPTIVE)
@click.option("--count", type=int, help="Use only the first photos.")
@click.option("--against", help="The network whose full protocol counts, such as an INT8 copy's parent.")
@click.option(
    "--enough", default=math.inf, help="Take the class at this far stricter threshold as the full one's."
)
@click.option("--traces", type=Path, default=common.TOOLS / "traces", help="Where to keep the traces.")
@click.option("--chart", type=Path, help="Draw the first network's; it needs labels.csv beside the images.")
@click.argument("networks", nargs=-1)
def main(registry, images, tta, count, against, enough, traces, chart, networks):
    photos = common.photos(images, count)
    common.print_header(
        "", "Protocol", "Threshold", "Photos", "Same top class", "At least", "Held out", "Views", "Less work"
    )
    networks = networks or ("resnet18", "resnet50")
    models = common.exported(registry, *networks)

    def traces_of(network, name):
        version = models.resolve(network)
        model = VotingModel(engine, version, models.file, protocols.choose(name, version.manifest))
        return kept_traces(traces, engine, model, photos, enough), model.threshold(1)

    with Engine(CpuBackend(1)) as engine:
        for network in networks:
            answers = {}
            for name in tta:
                traced, threshold = traces_of(network, name)
                reference = traces_of(against, name)[0] if against else traced
                full = answers[protocols.named(name).full] = reference.in_full()
                early = answers[name] = traced.stopped(threshold)
                same = int((full.classes == early.classes).sum())
                shares = [f"{each:.1%}" for each in (same / len(photos), lower_bound(same, len(photos)))]
                shares.append("" if against else f"{held_out_agreement(traced):.1%}")
                saving = f"{full.work.sum() / early.work.sum():.1f}×"
                common.print_row(network, name, threshold, len(photos), *shares, early.views.mean(), saving)
            if chart:
                chart_protocols(chart, engine, models, network, labels(images)[:count], photos, answers)
                chart = None


def labels(images):
    with (images.parent / "labels.csv").open() as file:
        classes = {Path(row["file"]).name: int(row["class"]) for row in csv.DictReader(file)}
    return [classes[each.name] for each in sorted(images.iterdir())]


def chart_protocols(path, engine, registry, network, truth, photos, answers):
    centre = Classifier(network, registry=registry, engine=engine, tta="center").classify(photos)
    answers, points = (
        {"center": ReplayedAnswers([each.top[0].index for each in centre], 1, np.ones(len(photos)))}
        | answers,
        {},
    )
    common.print_header("Protocol", "Images/s on one core", "Top-1")
    for name, each in answers.items():
        speed = images_per_second(
            Classifier(network, registry=registry, engine=engine, tta=name), photos, each.work
        )
        points[name] = speed, 100 * np.equal(each.classes, truth).mean()
        common.print_row(name, *points[name])
    draw(path, f"{network} on {len(photos)} ImageNet photos", points)


if __name__ == "__main__":
    main()
