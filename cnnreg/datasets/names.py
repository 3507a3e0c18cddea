"""What the names of files and folders say: which split they hold, and whether they name a class."""

import re

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset", "validset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout", "t10k"), "test"),
}
_CONTAINERS = frozenset(
    {"images", "image", "imgs", "img", "jpg", "jpeg", "png", "photos", "pics", "pictures", "files"}
    | {"data", "dataset", "set"}
)
_OVERLAYS = frozenset({"mask", "masks", "segmentation", "segmentations", "trimaps", "annotations"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_UNLABELLED = re.compile(r"unlabell?ed", re.IGNORECASE)


def words(name: str) -> list[str]:
    """In lower case and without digits: "TrainImages_v2" is train, images and v."""
    return [word.lower() for word in _WORD.findall(name)]


def split_in(name: str) -> str:
    """The split that a name mentions, as `seg_train` and `TestImages.txt` do. Empty if none, or several."""
    splits = {SPLITS[word] for word in (name.lower(), *words(name)) if word in SPLITS}
    return splits.pop() if len(splits) == 1 else ""


def other_words(name: str) -> tuple[str, ...]:
    """What a name says besides its split and that it holds images."""
    return tuple(word for word in words(name) if word not in SPLITS and word not in _CONTAINERS)


def is_container(name: str) -> bool:
    """Whether a folder's name, such as `images` or `test_set`, says nothing of what its images show."""
    return bool(words(name)) and not other_words(name)


def is_overlay(name: str) -> bool:
    """Whether a folder's name promises masks, which may share the names of their photos."""
    return not _OVERLAYS.isdisjoint(words(name))


def class_of(name: str) -> str:
    """The label that a folder or column stands for: none for Roboflow's "Unlabeled"."""
    return "" if _UNLABELLED.fullmatch(name) else name
