"""From a scan to a network's input: pipeline.py makes a Sample, and sample.py batches samples."""

from pcpn_mae.preprocessing.pipeline import (
    OBJECT_SAMPLING,
    POINT_SAMPLING,
    Sampling,
    get_surface,
    preprocess_scan,
    subsample_points,
)
from pcpn_mae.preprocessing.sample import Sample, collate_log_sizes, collate_samples
from pcpn_mae.preprocessing.stats import PreprocessStats

__all__ = [
    "OBJECT_SAMPLING",
    "POINT_SAMPLING",
    "PreprocessStats",
    "Sample",
    "Sampling",
    "collate_log_sizes",
    "collate_samples",
    "get_surface",
    "preprocess_scan",
    "subsample_points",
]
