"""Reading and preprocessing the files of a split, in parallel and through the cache."""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch

from pcpn_mae.config import PreprocessConfig, RunConfig
from pcpn_mae.console import create_progress_bar
from pcpn_mae.datasets.cache import load_cached
from pcpn_mae.datasets.duplicates import compute_fingerprint
from pcpn_mae.datasets.layouts import LAYOUTS
from pcpn_mae.datasets.listing import Source
from pcpn_mae.errors import UserError, wrap_read_errors
from pcpn_mae.preprocessing import (
    POINT_SAMPLING,
    Sample,
    Sampling,
    get_surface,
    preprocess_scan,
    subsample_points,
)


def get_preprocessing(config: RunConfig) -> tuple[PreprocessConfig, Sampling]:
    """How this data set's scans are preprocessed."""
    layout = LAYOUTS[config.data.layout]
    preprocess = replace(config.preprocess, up=config.preprocess.up or layout.up)
    if "keep_strays" not in layout.flags:  # a benchmark is scored on all of its points
        preprocess = replace(preprocess, keep_strays=True)
    if config.task != "segment":
        return preprocess, layout.sampling
    if layout.is_user_data:
        return preprocess, POINT_SAMPLING
    return preprocess, layout.sampling._replace(max_points=4096)


def load_samples(sources: list[Source], config: RunConfig, metadata_only: bool) -> list[Sample]:
    """A Sample for each scan. With `metadata_only` it has a label and fingerprint, but no points.

    In-memory sources, which the Python API passes, use neither the cache nor other processes.
    """
    preprocess, sampling = get_preprocessing(config)
    process = partial(
        process_sources, config=preprocess, sampling=None if metadata_only else sampling
    )
    is_on_disk = bool(sources) and all(source.reader for source in sources)
    has_workers = is_on_disk and not (metadata_only and sources[0].scans)
    worker_count = min(torch.get_num_threads(), len(sources) // 8) if has_workers else 0

    def build_samples() -> list[Sample]:
        chunks = list(
            batched(enumerate(sources), min(64, len(sources) // (2 * worker_count + 2) + 1))
        )
        pool = None
        if worker_count > 1:
            pool = ProcessPoolExecutor(
                worker_count, initializer=torch.set_num_threads, initargs=(1,)
            )
        samples = []
        try:
            with create_progress_bar("reading", len(sources), "file") as bar:
                results = pool.map(process, chunks) if pool else map(process, chunks)
                for chunk, result in zip(chunks, results, strict=True):
                    samples += result
                    bar.update(len(chunk))
        except BrokenProcessPool:
            fix = "OMP_NUM_THREADS=1 reads one file at a time"
            raise UserError(f"a reader was killed, probably for lack of memory; {fix}") from None
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)
        return samples

    if metadata_only or not is_on_disk:
        return build_samples()
    reads = [(getattr(source.reader, "__name__", ""), source.args) for source in sources]
    key = sampling, replace(preprocess, patches=0, use_size=False), reads[0]
    return load_cached(key, reads, [source.path for source in sources], build_samples)


def process_sources(
    sources: Iterable[tuple[int, Source]], config: PreprocessConfig, sampling: Sampling | None
) -> list[Sample]:
    samples = []
    for source_index, source in sources:
        for scan_index, (scan, label) in enumerate(source.read()):
            with wrap_read_errors(source.path, "cannot be preprocessed"):
                sample = Sample.from_points(np.zeros((0, 3)))
                if sampling:
                    sample = preprocess_scan(scan, config, sampling, str(source.path))
                fingerprint = compute_fingerprint(get_surface(scan, config).points)
            checksum = compute_checksum([scan.points, sample.row_labels])
            metadata = dict(label=label, source_index=(source_index, scan_index), checksum=checksum)
            samples.append(replace(sample, fingerprint=fingerprint, **metadata))  # type: ignore[arg-type]
    if not sampling:
        return samples
    samples = subsample_points(samples, config, sampling)
    return [replace(sample, row_index=np.zeros(0, np.int32)) for sample in samples]  # saves memory


def compute_checksum(arrays: Sequence[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).ravel(), checksum)
    return checksum
