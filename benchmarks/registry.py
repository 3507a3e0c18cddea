"""The registry's speed at 10,000 versions of 1,000 classes: `python -m benchmarks.registry [--quick]`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from benchmarks.common import seconds_of
from cnnreg.cli.output import print_table
from cnnreg.registry import Registry, aliases
from cnnreg.registry.manifest import CLASSIFIER, Manifest, Origin, Preprocessing
from tests.support import cnnreg

NAMES = 10
MANIFEST = Manifest(
    network="resnet50",
    preprocessing=Preprocessing(resize=256, crop=224, mean=(0.5,) * 3, std=(0.25,) * 3),
    labels=tuple(f"class number {index}" for index in range(1000)),
    synsets=tuple(f"n{index:08}" for index in range(1000)),
    origin=Origin(kind="trained"),
)


def median_ms(action: Callable[[], object], repeats: int) -> str:
    return f"{1000 * seconds_of(action, repeats):.1f}"


def measure(folder: Path, count: int, repeats: int) -> dict[str, str]:
    """Each version has a tiny file of its own, so the figures are the index's and not the disk's."""
    registry, graph = Registry(folder / "registry"), folder / "graph"
    serials = iter(range(count))

    def register() -> None:
        serial = next(serials)
        graph.write_text(str(serial))
        registry.register(f"model{serial % NAMES}", MANIFEST, {CLASSIFIER: graph})

    figures = {"Registry.register, ms": median_ms(register, count)}
    aliases.move(registry, "model0@prod", 1)
    figures["Registry.route, ms"] = median_ms(lambda: registry.route("model0@prod"), 100)
    for words in ("list", "list --json", "show model0", "alias model0@prod 1", "gc", "verify"):
        command = partial(cnnreg, *words.split(), "--registry", registry)
        figures[f"cnnreg {words}, ms"] = median_ms(command, repeats)
    figures["index, MB"] = f"{(folder / 'registry' / 'cnnreg.db').stat().st_size / 1e6:.1f}"
    return figures


@click.command()
@click.option("--quick", is_flag=True, help="200 versions, and one run of each command.")
def main(quick: bool) -> None:
    counts = (NAMES, 200 if quick else 10_000)
    columns = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), count, 1 if quick else 5))
    rows = ((title, *(column[title] for column in columns)) for title in columns[0])
    print_table(("MEDIAN", *(f"{count:,} VERSIONS" for count in counts)), rows)


if __name__ == "__main__":
    main()
