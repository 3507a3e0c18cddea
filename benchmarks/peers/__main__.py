"""`python -m benchmarks.peers`: images a second from JPEG bytes to the top five, with eight callers."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click
import numpy as np

from benchmarks import common
from benchmarks.load import WARM_UP_SECONDS, closed_loop, grpc_caller
from benchmarks.peers.hosting import PEERS, running
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.cpu_sessions import PROVIDER
from cnnreg.service.inference.devices import usable_cores
from cnnreg.service.inference.sessions import open_session
from tests.serving import Server
from tests.support import cnnreg

CALLERS = 8
# Model, the peers' protocol, and whether the files are a camera's.
CASES = {
    "center": ("resnet50", "center", False),
    "ten-crop": ("resnet50", "ten-crop", False),
    "INT8 center": ("resnet50-int8", "center", False),
    "12 megapixels": ("resnet18", "center", True),
}
# Ours, the peers' case that it is set against, and the least ratio.
TARGETS = [
    ("center", "center", 1.1),
    ("ten-crop", "ten-crop", 1.1),
    ("adaptive", "ten-crop", 4),
    ("INT8 center", "center", 3),
    ("INT8 center", "INT8 center", 1.3),
    ("12 megapixels", "12 megapixels", 2.3),
]


def bare_rate(graph, seconds):
    """Views a second of the plain graph, with no decoding and no server: one at a time on each core."""
    session, view = open_session(graph, PROVIDER, {}, 1), np.zeros((1, 224, 224, 3), np.uint8)

    def run(_):
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            count += len(session.run(["logits"], {"pixels": view})[0])
        return count / elapsed

    with ThreadPoolExecutor(usable_cores()) as threads:
        return sum(threads.map(run, range(usable_cores())))


@click.command()
@common.registry_option
@common.images_option
@common.only_option
@click.option("--seconds", default=10.0, help="Of each timing.")
@click.option("--instances", default=usable_cores(), help="Copies of the model in each peer.")
@click.option("--max-batch", default=2, help="Of each peer's dynamic batching.")
def main(registry, images, only, seconds, instances, max_batch):
    models, files = common.exported(registry, "resnet18", "resnet50"), common.photos(images)
    ours, best = {}, {}
    common.print_header("Images/s", "cnnreg", *PEERS, "network alone", "same top class")
    for case, (model, tta, camera) in CASES.items():
        if only not in case:
            continue
        if not any(each.name == model for each in models.versions()):
            cnnreg("quantize", "resnet50", images, "--registry", registry)
        graph = models.file(models.resolve(model), CLASSIFIER)
        sent = [common.as_camera_file(file) for file in files[:8]] if camera else files
        load = partial(closed_loop, images=sent, callers=CALLERS, seconds=seconds)
        with Server(registry, model) as server:
            load(partial(grpc_caller, server.address, model, tta), seconds=WARM_UP_SECONDS)
            # Ours runs before and after the peers, so that a drifting machine favours neither.
            runs, theirs = [load(partial(grpc_caller, server.address, model, tta))], []
            for peer in PEERS:
                with running(peer, graph, tta, sent[0], instances, max_batch) as connect:
                    theirs.append(load(connect))
            runs.append(load(partial(grpc_caller, server.address, model, tta)))
            if tta == "ten-crop":
                # For longer, as its cost depends on the photos.
                adaptive = partial(grpc_caller, server.address, model, "adaptive")
                ours["adaptive"] = load(adaptive, seconds=5 * seconds).rate
        ours[case], best[case] = statistics.mean(run.rate for run in runs), max(run.rate for run in theirs)
        answers = runs[0].answers
        same = [
            answers[at] == run.answers[at] for run in theirs for at in answers.keys() & run.answers.keys()
        ]
        bare = bare_rate(graph, seconds / 2) / (10 if tta == "ten-crop" else 1)
        common.print_row(
            case, ours[case], *(run.rate for run in theirs), bare, f"{statistics.mean(same):.1%}"
        )

    common.print_header("cnnreg", "images/s", "Against the best peer's", "Ratio", "Target", "")
    for case, against, least in TARGETS:
        if case in ours and against in best:
            ratio = ours[case] / best[against]
            common.print_row(case, ours[case], against, ratio, least, common.verdict(ratio >= least))


if __name__ == "__main__":
    main()
