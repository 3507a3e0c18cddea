"""Finding a network's weights among a checkpoint's tensors, by their structure.

The trunk, which is all but the head, may lie under any prefix. Its layers are matched by name or,
failing that, by order and shape. The head is whichever other layers lead on from the trunk's features.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from cnnreg.converters.checkpoints import Weights
from cnnreg.errors import InputError, listing

Path = tuple[str, ...]  # a dotted name, in parts
Layers = dict[Path, Weights]  # each layer's tensors, by the last part of their keys

TRAINING_ONLY = re.compile(r"(^|\.)aux\d\.|\.num_batches_tracked$")
# What DataParallel and torch.compile add to keys.
_WRAPPERS = {"module", "_orig_mod"}
# Of several sets of weights, the first of these is taken. timm and Ultralytics load their averaged weights.
# Lightning and MMEngine load `state_dict`, where they put any average; MMEngine's `ema_state_dict` is raw.
_PREFERRED = (
    "state_dict_ema",
    "model_ema",
    "ema",
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
)
_POOLING = re.compile(r"pool|^gem$", re.IGNORECASE)  # ours has no tensors, but a generalised mean has
_BOOKKEEPING = re.compile(r"optim|sched|scaler|rng|random|callbacks|loops|epoch|step", re.IGNORECASE)


class MisfitError(InputError):
    """Weights that are not those of the network. The message continues "FILE doesn't fit NETWORK: "."""


class _Trunk(NamedTuple):
    prefix: Path
    found: dict[Path, Path]  # from the network's layers to the file's
    by_name: bool


def match(
    weights: Weights,
    wanted: Weights,
    head_names: Sequence[str],
    *,
    key: str | None,
    named_classes: bool,
    remark: Callable[[str], None],
) -> Weights:
    """Find the tensors for `wanted`, as float32 in its shapes.

    `head_names` are any added hidden layers, then the output layer. `key` chooses among several sets of
    weights. `named_classes` says that the classes were stated, so that they may choose among output layers.
    """
    given, needed = _layers(weights), _layers(wanted)
    *hidden, output = map(_path, head_names)
    hidden_layers = {name: needed.pop(name) for name in hidden}
    output_layer = needed.pop(output)
    trunks = list(_find_trunks(given, needed))
    if not trunks:
        raise MisfitError(f"{_first_difference(given, needed)}{_contents(given)}")
    trunk = _choose(trunks, given, key, remark)

    others = [each for each in trunks if each is not trunk]
    taken = {name for each in trunks for name in each.found.values()}
    rest = {
        name: tensors
        for name, tensors in given.items()
        if name not in taken
        and all(_shared(name, trunk.prefix) >= _shared(name, each.prefix) for each in others)
    }
    head = {
        name: rest.pop(_find_hidden(_beside(trunk, rest), layer)) for name, layer in hidden_layers.items()
    }
    last = _find_output(_beside(trunk, rest), trunk.prefix, output, output_layer["weight"], named_classes)
    head[output] = _as_output(rest.pop(last), output_layer)
    _check_rest(rest, trunk, given)
    if not trunk.by_name:
        remark("The file names its layers in its own way, so they were matched by order and shape.")
    if unused := [name for name in _keys(rest) if not _BOOKKEEPING.search(name)]:
        remark(f"Left out, as no part of the network: {listing(unused, 5)}.")

    layers = {name: given[source] for name, source in trunk.found.items()} | head
    return {
        _key(name, each): tensor.float().reshape(wanted[_key(name, each)].shape)
        for name, tensors in layers.items()
        for each, tensor in tensors.items()
    }


def _layers(weights: Mapping[str, Tensor]) -> Layers:
    layers: Layers = {}
    for key, tensor in weights.items():
        if not TRAINING_ONLY.search(key):
            name, _, last = key.rpartition(".")
            layers.setdefault(_path(name), {})[last] = tensor
    return layers


def _find_trunks(given: Layers, needed: Layers) -> Iterator[_Trunk]:
    first = next(iter(needed))
    for start in (name for name, tensors in given.items() if _fits(tensors, needed[first])):
        prefix = start[: -len(first)]
        if start == prefix + first and all(_fits(given.get(prefix + name), needed[name]) for name in needed):
            yield _Trunk(prefix, {name: prefix + name for name in needed}, by_name=True)
            continue
        for length in reversed(range(len(start))):
            scope = {name: tensors for name, tensors in given.items() if name[:length] == start[:length]}
            if (found := _match_in_order(scope, needed)) and found[first] == start:
                yield _Trunk(start[:length], found, by_name=False)
                break


def _match_in_order(scope: Layers, needed: Layers) -> dict[Path, Path] | None:
    """Pair the weighted layers in turn, and so too the batch normalisations."""
    weighted = [".".join((*name, "")) for name, tensors in scope.items() if _rank(tensors) > 1]
    # safetensors sorts its keys as text, which puts layer 10 before layer 2.
    orders = [list(scope)] * (weighted != sorted(weighted)) + [sorted(scope, key=_numerically)]
    for order in orders:
        found: dict[Path, Path] = {}
        for is_kind in (lambda tensors: _rank(tensors) > 1, _is_norm):
            offered = (name for name in order if is_kind(scope[name]))
            for name in (name for name in needed if is_kind(needed[name])):
                # Only the output layer may be out of turn, and it is a matrix.
                source = next(
                    (each for each in offered if _rank(scope[each]) != 2 or _fits(scope[each], needed[name])),
                    None,
                )
                if source is None or not _fits(scope[source], needed[name]):
                    break
                found[name] = source
        if len(found) == len(needed):
            return found
    return None


def _choose(
    trunks: Sequence[_Trunk], given: Layers, key: str | None, remark: Callable[[str], None]
) -> _Trunk:
    def preference(trunk: _Trunk) -> list[int]:
        order = (*_PREFERRED, "")
        return [order.index(part) if part in order else len(order) for part in (*trunk.prefix, "")]

    def differ(one: _Trunk, other: _Trunk) -> bool:
        pairs = ((given[one.found[name]], given[other.found[name]]) for name in one.found)
        return not all(torch.equal(ours[each], theirs[each]) for ours, theirs in pairs for each in ours)

    sets = listing(repr(_key(trunk.prefix)) for trunk in trunks)
    chosen = [trunk for trunk in trunks if key is None or trunk.prefix[: len(_path(key))] == _path(key)]
    if not chosen:
        raise MisfitError(f"it has no weights under {key!r}, only under {sets}")
    best, *others = sorted(chosen, key=preference)
    if any(preference(other) == preference(best) and differ(best, other) for other in others):
        raise MisfitError(f"it holds several sets of weights, under {sets}: choose one with --weights-key")
    if others:
        remark(
            f"The file holds weights under {sets}. Took {_key(best.prefix)!r}; --weights-key chooses another."
        )
    return best


def _beside(trunk: _Trunk, rest: Layers) -> Layers:
    """The layers that are no nearer to another network's convolutions, such as a teacher's, than to ours."""
    foreign = [name for name, tensors in rest.items() if _rank(tensors) == 4 and _is_spatial(tensors)]
    return {
        name: tensors
        for name, tensors in rest.items()
        if all(_shared(name, each) <= _shared(name, trunk.prefix) for each in foreign)
    }


def _find_hidden(rest: Layers, wanted: Weights) -> Path:
    """The first layer of this shape. Of several, only numbers in their names can tell which that is."""
    fitting = sorted((name for name in rest if _fits(rest[name], wanted)), key=_numerically)
    shape = list(wanted["weight"].shape)
    if not fitting:
        raise MisfitError(f"--hidden calls for a layer {shape} with a bias, but it has {_shapes(rest)}")
    if len({re.sub(r"\d+", "", _key(name)) for name in fitting}) > 1:
        raise MisfitError(f"{listing(map(_key, fitting), 3)} could each be its hidden layer {shape}")
    return fitting[0]


def _find_output(rest: Layers, prefix: Path, output: Path, wanted: Tensor, named_classes: bool) -> Path:
    classes, width = len(wanted), wanted[0].numel()
    linear = {
        name: tensors["weight"].flatten(1).shape
        for name, tensors in rest.items()
        if _rank(tensors) == wanted.ndim
    }

    def scores_the_classes(name: Path) -> bool:
        return max(linear[name][0], 2) == classes

    candidates = [name for name in linear if linear[name][1] == width]
    candidates.sort(key=lambda name: (scores_the_classes(name), name == prefix + output), reverse=True)
    if not candidates:
        raise MisfitError(
            f"it has no output layer that reads {width} features; its other layers are {_shapes(rest)}"
        )
    best, outputs = candidates[0], linear[candidates[0]][0]
    _check_alone(best, rest, outputs, width)
    if not scores_the_classes(best):
        raise MisfitError(
            f"it has {max(outputs, 2)} classes, not {classes}; name them, one a line, in --labels FILE"
        )
    # A wrapper often keeps its backbone's own output layer, unused. Only the classes can rule that out.
    for rival in candidates[1:]:
        same_classes = scores_the_classes(rival)
        if same_classes and torch.equal(rest[rival]["weight"], rest[best]["weight"]):
            continue
        if same_classes or (best == prefix + output and not named_classes):
            way_out = "save it with one" if same_classes else "name your classes in --labels FILE"
            raise MisfitError(
                f"{_key(best)} {list(linear[best])} and {_key(rival)} {list(linear[rival])} "
                f"could each be its output layer: {way_out}"
            )
    return best


def _check_alone(output: Path, rest: Layers, outputs: int, width: int) -> None:
    """Refuse layers that may lie before or after the output layer, since a file doesn't show activations."""
    linear, others = [], []
    for name, tensors in rest.items():
        if name == output or not _rank(tensors):
            continue
        weight = tensors["weight"]
        in_its_sequence = name[:-1] == output[:-1] and _key(name[-1:]).isdigit()
        if weight.ndim == 1:  # a normalisation, a PReLU, or a loss's weights for the classes
            if "bias" in tensors or in_its_sequence:
                others.append(name)
        elif weight.ndim == _rank(rest[output]) and (weight[0].numel() == outputs or len(weight) == width):
            linear.append(name)
    if linear or others:
        head = {name: tensors for name, tensors in rest.items() if name in (output, *linear, *others)}
        hidden = "if just a ReLU follows each but the last, give their widths, as in --hidden 256; otherwise "
        raise MisfitError(
            f"its head has several layers ({_shapes(head)}): "
            f"{'' if others else hidden}export the model to ONNX, and use `cnnreg import`"
        )


def _as_output(tensors: Weights, wanted: Weights) -> Weights:
    """With a bias, and with a lone sigmoid unit as the two logits that give the same probability."""
    if extra := tensors.keys() - wanted.keys():
        raise MisfitError(f"its output layer also has {listing(sorted(extra), 3)}")
    layer = {"bias": torch.zeros(len(tensors["weight"]))} | tensors
    if layer["bias"].shape != layer["weight"].shape[:1]:
        raise MisfitError(f"its output layer's bias has shape {list(layer['bias'].shape)}")
    if len(layer["weight"]) == 1:
        return {name: torch.cat([-tensor, tensor]) / 2 for name, tensor in layer.items()}
    return layer


def _check_rest(rest: Layers, trunk: _Trunk, given: Layers) -> None:
    """Refuse tensors that belong to the network, as those of a deeper one's further blocks do."""
    depth = len(trunk.prefix)
    stages = {name[: depth + 1] for name in trunk.found.values()}
    extra = [
        repr(_key(name, each))
        for name, tensors in rest.items()
        if name[: depth + 1] in stages
        or (name[:-1] == trunk.prefix[: len(name) - 1] and _POOLING.search(_key(name[-1:])))
        or (name[:depth] == trunk.prefix and (_rank(tensors) == 4 or _is_norm(tensors)))
        for each in tensors
    ]
    if extra:
        raise MisfitError(f"it also has {listing(extra, 3)}{_contents(given)}")


def _first_difference(given: Layers, needed: Layers) -> str:
    """By name, under the prefix that has the most of the network's layers."""
    first = next(iter(needed))
    prefixes = [name[: -len(first)] for name in given if name[-len(first) :] == first]
    if not prefixes:
        return "neither the names nor the shapes of its layers match"
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in given for name in needed))
    if missing := [
        _key(name, each)
        for name in needed
        for each in needed[name]
        if each not in given.get(prefix + name, ())
    ]:
        return f"it lacks {listing(missing, 3)}"
    name = next(name for name in needed if not _fits(given[prefix + name], needed[name]))
    ours, theirs = needed[name], given[prefix + name]
    each = next(each for each in theirs if each not in ours or theirs[each].shape != ours[each].shape)
    if each not in ours:
        return f"it also has {_key(name, each)!r}"
    return f"its {_key(name, each)} has shape {list(theirs[each].shape)}, not {list(ours[each].shape)}"


def _shapes(layers: Layers) -> str:
    return listing(
        (f"{_key(name)} {list(each['weight'].shape)}" for name, each in layers.items() if _rank(each)), 4
    )


def _contents(given: Layers) -> str:
    weighted = [
        f"{_key(name)!r} {list(each['weight'].shape)}" for name, each in given.items() if _rank(each) > 1
    ]
    if not weighted:
        return f". It holds no state_dict; its tensors are {listing(_keys(given), 3)}"
    return (
        f". It has {len(weighted)} weighted layers, from {weighted[0]} to {weighted[-1]}. Check the "
        "network's name and options, or give `cnnreg import` a timm or Transformers folder, or an ONNX file"
    )


def _fits(tensors: Weights | None, wanted: Weights) -> bool:
    """Whether the keys and shapes agree. A matrix may be stored as a convolution, as in timm's VGG."""
    return (
        tensors is not None
        and tensors.keys() == wanted.keys()
        and all(
            (tensors[each].flatten(1) if (tensors[each].ndim, like.ndim) == (4, 2) else tensors[each]).shape
            == like.shape
            for each, like in wanted.items()
        )
    )


def _rank(tensors: Weights) -> int:
    return tensors["weight"].ndim if "weight" in tensors else 0


def _is_spatial(tensors: Weights) -> bool:
    return tensors["weight"].shape[2:].numel() > 1


def _is_norm(tensors: Weights) -> bool:
    return "running_mean" in tensors


def _path(name: str) -> Path:
    return tuple(part for part in name.split(".") if part and part not in _WRAPPERS)


def _key(name: Path, *tensor: str) -> str:
    return ".".join((*name, *tensor))


def _keys(layers: Layers) -> Iterable[str]:
    return (_key(name, each) for name, tensors in layers.items() for each in tensors)


def _shared(one: Path, other: Path) -> int:
    """How many leading parts two names have in common."""
    return sum(takewhile(bool, map(operator.eq, one, other, strict=False)))


def _numerically(name: Path) -> list[int | str]:
    return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"(\d+)", ".".join(name)))]
