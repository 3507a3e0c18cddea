"""`python -m benchmarks.agreement`: how often `adaptive` gives ten-crop's top class, and at what cost."""

import statistics

import click

from benchmarks import common
from cnnreg import Classifier


@click.command()
@common.registry_option
@common.images_option
@click.argument("networks", nargs=-1)
def main(registry, images, networks):
    files = common.photos(images)
    common.print_header("", "Photos", "adaptive agrees", "Views")
    for network in networks or ("resnet50", "resnet18"):
        models, records = common.exported(registry, network), {}
        for tta in ("ten-crop", "adaptive"):
            with Classifier(network, registry=models, tta=tta) as classifier:
                records[tta] = list(classifier.classify(files, top=1))
        same = [
            full.top[0].index == short.top[0].index for full, short in zip(*records.values(), strict=True)
        ]
        views = statistics.fmean(record.views for record in records["adaptive"])
        common.print_row(network, len(files), f"{statistics.mean(same):.1%}", views)


if __name__ == "__main__":
    main()
