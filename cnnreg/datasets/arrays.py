"""Data sets that ship as arrays of pixels: MNIST, CIFAR, SVHN, STL-10, NumPy files and tables of pixels."""

import gzip
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import ArrayLike, NDArray

from cnnreg.datasets.columns import Columns
from cnnreg.datasets.folders import files_in
from cnnreg.datasets.labels import read_class_names
from cnnreg.datasets.names import split_in, words
from cnnreg.datasets.samples import Remark, Sample
from cnnreg.errors import InputError, NotFoundError, first_line, listing

Pixels = NDArray[np.uint8]

# How the names of published arrays end, in lower case. `score` tests every file of a folder with them.
ARRAY_SUFFIXES = (
    *("idx3-ubyte", "idx3-ubyte.gz", "_32x32.mat", "train_x.bin", "test_x.bin", "unlabeled_x.bin"),
    *(
        f"{batch}{binary}"
        for batch in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6)))
        for binary in ("", ".bin")
    ),
)
_IDX = re.compile(r"(?P<part>[^.].*)-images[-.]idx3-ubyte(\.gz)?")
_CIFAR = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CIFAR_100 = re.compile(r"(train|test)(\.bin)?")
_CIFAR_100_NAMES = ("meta", "fine_label_names.txt")
_PIXEL_HEADING = re.compile(r"pixel_?\d*|pixels|\d+x\d+", re.IGNORECASE)
_PIXEL_HEADER = re.compile(rb'(?i)(^|,)"?(pixels"?(,|\s*$)|(pixel_?1|1x1)"?,)')
_LARGEST = 4 << 30  # bytes in an IDX file
_NUMPY_PICKLES = {"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"}


def reader_of(path: Path) -> Callable[[Path], list[Sample]] | None:
    """What reads this file, if it has the name of a published data set's array."""
    if _CIFAR_100.fullmatch(path.name) and any(path.with_name(name).is_file() for name in _CIFAR_100_NAMES):
        return _read_cifar
    return next((reader for pattern, reader in _READERS if pattern.fullmatch(path.name)), None)


def is_array_name(name: str) -> bool:
    return bool(_CIFAR_100.fullmatch(name)) or any(pattern.fullmatch(name) for pattern, _ in _READERS)


def read_array_folder(folder: Path, remark: Remark) -> list[Sample]:
    """The arrays in a folder, each in the split that its name gives. Empty if it has none."""
    samples, idx_files = [], dict[str, Path]()
    for file in files_in(folder, is_array_name):
        if file.suffix == ".npz" or not (read := reader_of(file)):
            continue
        split = split_in(file.name) or "train"
        if name := _IDX.fullmatch(file.name):
            split = split_in(name["part"].rpartition("-")[2]) or "train"
            if (first := idx_files.setdefault(split, file)) != file:
                if first.name.startswith(f"{name['part']}-images"):  # both packed and unpacked
                    continue
                raise InputError(f"{first} and {file} are different data sets; give each its own folder")
        elif file.name.startswith(("extra", "unlabeled")):
            remark(f"Not using {file}; give it as the data to use it")
            continue
        samples += [replace(sample, split=split) for sample in read(file)]
    return samples


def _read_idx(images_file: Path) -> list[Sample]:
    """The images, with the classes in the labels file beside them."""
    stem = images_file.name.rpartition("-images")[0]
    labels_file = min(
        (file for file in images_file.parent.iterdir() if file.name.startswith(f"{stem}-labels")),
        default=None,
    )
    if labels_file is None:
        raise NotFoundError(f"{images_file} has no labels: put {stem}-labels-idx1-ubyte beside it")
    images, labels = _idx_array(images_file, dimensions=3), _idx_array(labels_file, dimensions=1)
    return _samples(images_file, images, labels)


def _idx_array(path: Path, dimensions: int) -> Pixels:
    """A big-endian header of sizes, then unsigned bytes."""
    with _parsing(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= _LARGEST:
            raise InputError(f"{path} is not a {dimensions}-dimensional IDX file of 1 byte to 4 GiB")
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def _read_cifar(path: Path) -> list[Sample]:
    """A batch of CIFAR-10 or CIFAR-100, pickled or binary, with the fine classes of the latter."""
    hundred, names = bool(_CIFAR_100.fullmatch(path.name)), []
    with _parsing(path):
        if path.suffix == ".bin":
            rows = np.fromfile(path, np.uint8).reshape(-1, 1 + hundred + 3 * 32 * 32)
            images, labels = rows[:, 1 + hundred :], rows[:, int(hundred)]
            names = _names_in(path.with_name("fine_label_names.txt" if hundred else "batches.meta.txt"))
        else:
            batch = _unpickle(path)
            images, labels = batch["data"], batch["fine_labels" if hundred else "labels"]
            if (meta := path.with_name("meta" if hundred else "batches.meta")).is_file():
                names = list(map(_decoded, _unpickle(meta)["fine_label_names" if hundred else "label_names"]))
        return _samples(path, images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, names)


def _read_svhn(path: Path) -> list[Sample]:
    """The digit 0 has the label 10."""
    with _parsing(path):
        arrays = load_matlab(path, squeeze_me=False)
        return _samples(path, arrays["X"].transpose(3, 0, 1, 2), arrays["y"] % 10)


def _read_stl(path: Path) -> list[Sample]:
    """STL-10 stores each channel by columns, and numbers its classes from 1."""
    with _parsing(path):
        images = np.memmap(path, np.uint8, "r").reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
        labels_file = path.with_name(path.name.replace("_X", "_y"))
        labels = np.fromfile(labels_file, np.uint8) - 1 if labels_file.is_file() else None
        return _samples(path, images, labels, _names_in(path.with_name("class_names.txt")))


def _read_npz(path: Path) -> list[Sample]:
    """Pairs of arrays, named as by Keras (x_train, y_train) or MedMNIST (train_images, train_labels)."""
    with _parsing(path), np.load(path) as arrays:
        images, labels = (
            {split_in(key): key for key in arrays if not set(words(key)).isdisjoint(kinds)}
            for kinds in (("x", "images", "imgs", "data"), ("y", "labels", "targets"))
        )
        if not images:
            raise InputError(f"{path} holds {listing(arrays)}; name its arrays images and labels")
        return [
            replace(sample, split=split)
            for split, key in images.items()
            for sample in _samples(
                f"{path}::{key}", arrays[key], arrays[labels[split]] if split in labels else None
            )
        ]


_READERS = (
    (_IDX, _read_idx),
    (_CIFAR, _read_cifar),
    (re.compile(r"(train|test|extra)_32x32\.mat"), _read_svhn),
    (re.compile(r"(train|test|unlabeled)_X\.bin"), _read_stl),
    (re.compile(r".+\.npz"), _read_npz),
)


def is_pixel_table(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".csv" and bool(_PIXEL_HEADER.search(file.readline(4096)))


def read_pixel_table(path: Path, remark: Remark) -> list[Sample]:
    """A CSV with a square grey image in each row: a column for each pixel, or all of them in one."""
    with _parsing(path):
        table = pyarrow.csv.read_csv(path)
        of_pixels = [name for name in table.column_names if _PIXEL_HEADING.fullmatch(name)]
        if len(of_pixels) == 1:
            values = np.array([np.array(cell.split(), int) for cell in table[of_pixels[0]].to_pylist()])
        else:
            values = np.column_stack([table[name].to_numpy() for name in of_pixels])
    side = math.isqrt(values.shape[1])
    if side * side != values.shape[1]:
        raise InputError(f"{path} has {values.shape[1]} pixels in a row, which make no square grey image")
    others = table.drop_columns(of_pixels).to_pydict()
    cells = [["" if cell is None else str(cell) for cell in column] for column in others.values()]
    columns = Columns(str(path), list(others), cells, lambda row: f"{path}, line {row + 2}")
    splits, classes = columns.take_splits(remark) or [""] * len(values), columns.classes()
    samples = _samples(path, values.reshape(-1, side, side), None)
    return [
        replace(sample, label=label, split=splits[row])
        for row, sample in enumerate(samples)
        for label in (classes and classes.labels[row]) or [""]
    ]


def load_matlab(path: Path, squeeze_me: bool = True) -> Any:
    from scipy.io import loadmat  # it takes a quarter of a second to import
    from scipy.io.matlab import MatReadError

    try:
        with _parsing(path), path.open("rb") as file:
            return loadmat(file, squeeze_me=squeeze_me)
    except (MatReadError, NotImplementedError, OSError) as error:
        raise InputError(f"{path} can't be read as a MATLAB file: {first_line(error)}") from None


def _samples(
    source: Path | str, images: NDArray[Any], labels: ArrayLike | None, names: Sequence[str] = ()
) -> list[Sample]:
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not (images.ndim == 3 or images.shape[3:] == (3,)):
        raise InputError(f"{source} has the shape {images.shape}, which is not of grey or RGB images")
    if images.dtype != np.uint8 and not np.array_equal(images, images := images.astype(np.uint8)):
        raise InputError(f"{source} holds other pixels than whole numbers from 0 to 255")
    if labels is None:
        return [Sample(f"{source}#{row}", "", image) for row, image in enumerate(images)]
    classes = np.asarray(labels).reshape(len(np.asarray(labels)), -1)
    if len(classes) != len(images):
        raise InputError(f"{source} holds {len(images)} images but {len(classes)} labels")
    if classes.shape[1] > 1:
        if (classes.sum(1) != 1).any():
            raise InputError(f"{source} gives its images several classes each, where a classifier needs one")
        classes = classes.argmax(1)
    return [
        Sample(
            f"{source}#{row}",
            names[each] if names else str(each),
            images[row],
            number=each if names else None,
        )
        for row, each in enumerate(classes.ravel().tolist())
    ]


def _names_in(path: Path) -> list[str]:
    return list(read_class_names(path).by_number.values()) if path.is_file() else []


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Python 3 writes bytes with it
            return str.encode
        if module.partition(".")[0] != "numpy" or name not in _NUMPY_PICKLES:
            raise InputError(f"a batch of CIFAR holds only arrays, but this file would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {
            _decoded(key): value for key, value in _ArrayUnpickler(file, encoding="latin1").load().items()
        }


def _decoded(text: str | bytes) -> str:
    return text.decode() if isinstance(text, bytes) else text


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        *(struct.error, pickle.UnpicklingError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error),
        *(pa.ArrowException, ValueError, EOFError, LookupError, AttributeError),
    ) as error:
        raise InputError(
            f"{path} is damaged, cut short or not what its name says ({first_line(error)}); download it again"
        ) from None
