"""Labelled images, in the layouts that the field ships them in.

`layouts` recognises what a path holds, and hands it to the reader of that layout: `folders`, `annotations`,
`parquet`, `webdataset`, `arrays` or `published`. Each gives samples. `reading` checks and divides them.
"""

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
