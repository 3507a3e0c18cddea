"""`python -m benchmarks.gpu`: `score` against torch scripts, and the server against `score`."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks import common
from benchmarks.gpu.check import STEPS, WARM_UP_SECONDS, run_steps
from benchmarks.gpu.engine import Probe
from benchmarks.load import closed_loop, grpc_caller, many_callers
from benchmarks.rates import listed, score_rate
from tests.serving import Server
from tests.support import cnnreg


def compare(title, ours, theirs, least=None):
    ratio = ours / theirs
    common.print_row(title, ours, theirs, ratio, least or "", common.verdict(ratio >= least) if least else "")


@click.command()
@common.registry_option
@common.images_option
@click.option(
    "--device", default="cuda:0", help="Repeat it for more processes. `cpu` only shows that this works."
)
@click.option("--untrained", is_flag=True, help="For a host with no network. Leaves `adaptive` out.")
@click.option("--seconds", default=8.0, help="Of each timing.")
@click.option("--clients", default=5, help="Processes of 128 callers each.")
@click.option("--check", is_flag=True, help="Instead, try everything once, in under eight minutes.")
@click.option("--step", type=click.Choice([step.__name__ for step in STEPS]), help="One step of the check.")
def main(registry, images, device, untrained, seconds, clients, check, step):
    if step:
        next(each for each in STEPS if each.__name__ == step)(registry, images, device)
    elif check:
        common.exported(registry, "resnet18", "resnet50")
        raise SystemExit(not run_steps(["--registry", registry, "--images", images, "--device", device]))
    else:
        measure(registry, images, device, untrained, seconds, clients)


def measure(registry, images, device, untrained, seconds, clients):
    from benchmarks.gpu.scripts import Scripts

    weights, first_device = ["--untrained"] * untrained, device.partition(",")[0]
    small, model = (
        cnnreg("export", n, *weights, "--registry", registry).stdout.strip() for n in ("resnet18", "resnet50")
    )
    files, scripts = common.photos(images), Scripts("resnet50", first_device, seconds)
    scored = {}

    def score(tta, model=model, files=files):
        with tempfile.TemporaryDirectory() as folder:
            return score_rate(
                registry, model, tta, listed(files, Path(folder)), device, seconds, WARM_UP_SECONDS
            )

    common.print_header("Images/s", "Ours", "Theirs", "Ratio", "Target", "")
    for tta, against_stock, against_expert in (("center", 5, 1.4), ("ten-crop", 4, None)):
        stock, expert = scripts.stock(files, tta), scripts.expert(files, tta)
        scored[tta] = score(tta)
        compare(f"`score`, `{tta}`: the stock script", scored[tta], stock, against_stock)
        compare(f"`score`, `{tta}`: the expert script", scored[tta], expert, against_expert)
    alone = Probe(registry, model, device).network_alone(seconds)
    compare("`score`, `ten-crop`: our network alone ÷ 10", scored["ten-crop"], alone / 10, 0.9)
    if not untrained:
        scored["adaptive"] = score("adaptive")
        compare("`score`, `adaptive`: the expert script's ten-crop", scored["adaptive"], expert, 2.3)
    one_at_a_time = scripts.multi_scale(files)
    compare("`multi-scale`: one image at a time", score("multi-scale"), one_at_a_time, 2)
    camera = [common.as_camera_file(file) for file in files[:8]]
    stock = Scripts("resnet18", first_device, seconds).stock(camera, "center")
    compare("12 megapixels, ResNet-18: the stock script", score("center", small, camera), stock, 3)

    start = time.perf_counter()
    with Server(registry, model, device=device) as server:
        ready = time.perf_counter() - start
        many_callers(server.address, model, "center", files, clients, WARM_UP_SECONDS)
        for tta in sorted(scored.keys() - {"ten-crop"}):
            served = many_callers(server.address, model, tta, files, clients, seconds)
            compare(f"gRPC, `{tta}`: our `score`", served, scored[tta], 0.7)
        alone = closed_loop(partial(grpc_caller, server.address, model, "center"), files, 1, seconds)
    median, tail = alone.milliseconds(50), alone.milliseconds(99)
    print(
        f"\nOne caller: p50 {median:.1f} ms, p99 {tail:.1f} ms: {common.verdict(median <= 4 and tail <= 8)}"
    )
    print(f"Ready in {ready:.0f} s: {common.verdict(ready <= 10)}")


if __name__ == "__main__":
    main()
