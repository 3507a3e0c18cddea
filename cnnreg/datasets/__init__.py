"""Labelled images for training, evaluating and quantizing: class folders, a CSV, or IDX files."""

from cnnreg.datasets.classes import class_names, match_classes
from cnnreg.datasets.reading import data_name, open_dataset, open_images
from cnnreg.datasets.samples import Dataset, Sample
from cnnreg.datasets.splits import split

__all__ = [
    "Dataset",
    "Sample",
    "class_names",
    "data_name",
    "match_classes",
    "open_dataset",
    "open_images",
    "split",
]
