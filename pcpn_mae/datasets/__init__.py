"""From --data to a Dataset: detect_layout, list_dataset, then load_dataset."""

from pcpn_mae.datasets.dataset import Dataset, get_labels, log_dataset, read_dataset
from pcpn_mae.datasets.generated import GENERATORS
from pcpn_mae.datasets.layouts import LAYOUTS, detect_layout, list_dataset
from pcpn_mae.datasets.listing import Listing, Source
from pcpn_mae.datasets.splits import iter_folds, load_dataset, load_unseen_dataset

__all__ = [
    "GENERATORS",
    "LAYOUTS",
    "Dataset",
    "Listing",
    "Source",
    "detect_layout",
    "get_labels",
    "iter_folds",
    "list_dataset",
    "load_dataset",
    "load_unseen_dataset",
    "log_dataset",
    "read_dataset",
]
