"""The gist of a whole server's metrics, which the supervisor works out for the console."""

from collections import Counter

import msgspec

from cnnreg.service.rpc.totals import Samples

# The calls that run a model. Probes and the console's own calls would drown them on a quiet server.
UNARY_METHODS = ("Classify", "Embed", "Locate", "ScoreMap", "ModelInfer")
_METHODS = (*UNARY_METHODS, "ClassifyStream", "ModelStreamInfer")


class Activity(msgspec.Struct, kw_only=True):
    """Counts since the server started. A histogram maps each upper bound to the count at or below it."""

    seconds: float  # since it started, when these were counted
    calls: dict[str, int]  # by status
    images: int
    call_seconds: dict[str, int]
    batch_sizes: dict[str, int]  # of the networks
    memory: int  # bytes, of all front ends and workers


def summarise(samples: Samples, seconds: float, memory: int) -> Activity:
    def by(label: str, name: str, **wanted: tuple[str, ...]) -> dict[str, int]:
        sums = Counter[str]()
        for series, value in samples.items():
            labels = dict(series.labels)
            if series.name == name and all(labels[key] in values for key, values in wanted.items()):
                sums[labels[label]] += round(value)
        return dict(sums)

    return Activity(
        seconds=seconds,
        calls=by("status", "cnnreg_calls_total", method=_METHODS),
        images=sum(by("model", "cnnreg_images_total").values()),
        call_seconds=by("le", "cnnreg_call_seconds_bucket", method=UNARY_METHODS),
        batch_sizes=by("le", "cnnreg_batch_size_bucket", stage=("network",)),
        memory=memory,
    )
