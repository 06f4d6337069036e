"""A directory of the user's files: which are clouds, and each one's split and class."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from pcpn_mae.config import RunConfig
from pcpn_mae.console import escape_text
from pcpn_mae.datasets.listing import LabelledScan, Listing, Source
from pcpn_mae.errors import UserError
from pcpn_mae.io import SUFFIXES, is_point_cloud_file, read_scan

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Location(NamedTuple):
    split: str
    class_name: str  # "" outside any class directory


class DirectoryContents(NamedTuple):
    clouds: list[Path]
    other_files: list[Path]
    subdirectories: list[Path]


def list_user_files(root: Path, config: RunConfig) -> Listing:
    """CLASS/file, with train/ and test/ optionally above or below; or files with no class."""
    contents = walk_directory(root)
    locations = {path: parse_location(path.relative_to(root).parent) for path in contents.clouds}
    train, val, test = (
        [path for path, location in locations.items() if location.split == split]
        for split in ("train", "val", "test")
    )
    if val:
        role = "not used" if test else "the test split"
        logger.info("the %d validation files are %s", len(val), role)
    test = test or val
    classes = sorted({locations[path].class_name for path in train + test})
    if config.task == "classify":
        check_class_directories(root, contents, locations)
    with_labels, attributes = config.task == "segment", config.preprocess.attributes

    def make_source(path: Path) -> Source:
        label = classes.index(locations[path].class_name)
        return Source(path, read_user_file, (label, with_labels, attributes))

    train_sources, test_sources = (list(map(make_source, paths)) for paths in (train, test))
    if with_labels:
        return Listing(train_sources, test_sources, "segment")
    task = "classify" if len(classes) > 1 or config.task == "classify" else ""
    return Listing(train_sources, test_sources, task, classes)


def read_user_file(
    path: Path, label: int, with_labels: bool, attributes: tuple[str, ...]
) -> list[LabelledScan]:
    return [(read_scan(path, with_labels, attributes), label)]


def walk_directory(root: Path) -> DirectoryContents:
    """Everything below `root`, in the same order on every platform. A file lists itself."""
    if not root.is_dir():
        return DirectoryContents([root], [], [])
    contents = DirectoryContents([], [], [])
    for directory, children, names in os.walk(root, followlinks=True):
        children[:] = [name for name in children if not name.startswith((".", "__MACOSX"))]
        contents.subdirectories.extend(Path(directory, name) for name in children)
        for path in (Path(directory, name) for name in names):
            (contents.clouds if is_point_cloud_file(path) else contents.other_files).append(path)
    if not contents.clouds:
        raise UserError(f"{root} has no known layout and no files ending in {' '.join(SUFFIXES)}")
    if contents.other_files:
        count, example = len(contents.other_files), escape_text(str(max(contents.other_files)))
        logger.info("skipping %d file(s) that are not clouds, such as %s", count, example)
    contents.clouds.sort(key=lambda path: path.parts)  # a WindowsPath would ignore case
    return contents


def parse_location(directory: Path) -> Location:
    """From the path of a directory relative to the root."""
    splits = [SPLIT_NAMES[name.lower()] for name in directory.parts if name.lower() in SPLIT_NAMES]
    others = [name for name in directory.parts if name.lower() not in SPLIT_NAMES]
    class_name = unicodedata.normalize("NFC", others[0]) if others else ""  # macOS stores NFD
    return Location(splits[0] if splits else "train", class_name)


def check_class_directories(
    root: Path, contents: DirectoryContents, locations: dict[Path, Location]
) -> None:
    for path, location in locations.items():
        if not location.class_name:
            expected = "expected DIRECTORY/CLASS/files, where CLASS is not train, test or val"
            raise UserError(f"{path} is in no class directory; {expected}")

    populated = set(locations.values())
    classes = {location.class_name for location in populated}
    unreadable = {path.parent for path in contents.other_files if not path.name.startswith(".")}
    for directory in sorted(contents.subdirectories):
        relative = directory.relative_to(root)
        location = parse_location(relative)
        is_in_split = any(name.lower() in SPLIT_NAMES for name in relative.parts)
        is_missing_from_split = (
            is_in_split and directory in unreadable and location not in populated
        )
        if location.class_name and (location.class_name not in classes or is_missing_from_split):
            raise UserError(
                f"{directory} is a class directory with no readable file; move it away, or save "
                f"its files as one of {' '.join(SUFFIXES)}"
            )

    trained = {location.class_name for location in populated if location.split == "train"}
    if trained and classes - trained:
        raise UserError(f"{root}: the class {min(classes - trained)!r} has no training files")
