"""The files of a data set, before any is read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pcpn_mae.errors import wrap_read_errors
from pcpn_mae.io import Scan

type LabelledScan = tuple[Scan, int]  # with its class, or in part segmentation its category

MAX_PRELOAD_BYTES = 2**28


class Source(NamedTuple):
    """A file of one or more scans, or scans that are in memory."""

    path: Path  # of an in-memory source, only its name
    reader: Callable[..., list[LabelledScan]] | None = None  # takes `path` and `args`
    args: tuple[Any, ...] = ()
    scans: list[LabelledScan] | None = None

    def read(self) -> list[LabelledScan]:
        if self.scans is not None:
            return self.scans
        assert self.reader is not None
        with wrap_read_errors(self.path):
            return self.reader(self.path, *self.args)


@dataclass(frozen=True)
class Listing:
    train: list[Source]
    test: list[Source]
    task: str  # the task that its labels support, or "" if it has none
    classes: list[str] = field(default_factory=list)  # if empty, the label values name them
    categories: dict[str, int] = field(default_factory=dict)  # each one's part count


def preload_training_files(listing: Listing) -> Listing:
    """Keep a small training split in memory, so that several passes read each file once."""
    unread = [source.path for source in listing.train if source.scans is None]
    if sum(path.stat().st_size for path in unread) > MAX_PRELOAD_BYTES:
        return listing
    return replace(
        listing, train=[source._replace(scans=source.read()) for source in listing.train]
    )
