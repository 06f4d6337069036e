"""Default flags on real scans, against a random forest with the same files and attributes.

    OMP_NUM_THREADS=1 python benchmarks/scans.py DATA [--only ROW ...] [--seeds 0 1 2]

DATA holds the data sets that ROWS names, each with train/ and test/. Every test file, or every
labelled point of it, is scored. Results are saved as they come, so running it again resumes.
With --validation the test files are not read: tune only with that.
"""

import argparse
import csv
import json
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import forest
import numpy as np
from common import format_scores, print_header, print_row, write_json
from sklearn.metrics import jaccard_score

from pcpn_mae import fit_classifier, fit_segmenter
from pcpn_mae.datasets.directories import walk_directory
from pcpn_mae.io import read_scan


class Row(NamedTuple):
    directory: str
    is_per_point: bool
    options: dict = {}  # of fit_classifier or fit_segmenter
    shots: int = 0  # training files of each class; 0 for all


ROWS = {
    "kitti-10": Row("kitti_objects", False, shots=10),
    "kitti": Row("kitti_objects", False),
    "shrec-10": Row("shrec11", False, shots=10),
    "shrec": Row("shrec11", False),
    "aliens": Row("coseg_aliens", True, {"up": "y"}),
    "oakland": Row("oakland", True, {"block": 5}),
    "semantickitti": Row("semantickitti", True, {"block": 5, "attributes": ["intensity"]}),
    "scannet": Row("scannet", True, {"block": 1, "attributes": ["red", "green", "blue"]}),
}


def split_files(root, row, seed, validation):
    """The training files and the files to score."""
    rng = np.random.default_rng(seed)
    train = walk_directory(root / row.directory / "train").clouds
    if validation:
        groups = get_recordings(root, row, train)
        names = rng.permutation(sorted(set(groups.values())))
        held_out = set(names[: max(2, len(names) // 4)])
        test = [path for path in train if groups[path] in held_out]
        train = [path for path in train if groups[path] not in held_out]
    else:
        test = walk_directory(root / row.directory / "test").clouds
    if not row.shots:
        return train, test
    shots = []
    for directory in sorted({path.parent for path in train}):
        members = [path for path in train if path.parent == directory]
        shots += [members[i] for i in rng.permutation(len(members))[: row.shots]]
    return shots, test


def get_recordings(root, row, paths):
    """Each file's group in a split: a KITTI vehicle recurs in its drive, a room in its scans."""
    if row.directory == "kitti_objects":
        with (root / "kitti_drives.csv").open() as file:
            drives = {root / row.directory / r["file"]: r["drive"] for r in csv.DictReader(file)}
        return {path: drives[path] for path in paths}
    return {
        path: path.name.split("_")[0] if row.directory == "scannet" else str(path) for path in paths
    }


def read_scans(row, paths):
    return [read_scan(path, row.is_per_point, row.options.get("attributes", ())) for path in paths]


def get_labels(row, paths):
    if row.is_per_point:
        return np.concatenate([scan.labels for scan in read_scans(row, paths)])
    return np.array([path.parent.name for path in paths])


def compute_score(row, labels, predicted):
    """Accuracy, or mIoU over all labelled points."""
    if not row.is_per_point:
        return 100 * np.mean(labels == predicted)
    return 100 * jaccard_score(labels[labels >= 0], predicted[labels >= 0], average="macro")


def compute_forest_features(row, paths):
    features = []
    for scan in read_scans(row, paths):
        points = scan.points[:, [0, 2, 1]] * [1, -1, 1] if "up" in row.options else scan.points
        if row.is_per_point:
            attributes = scan.attributes if "attributes" in row.options else None
            features.append(forest.compute_point_features(points, attributes))
        else:
            features.append([forest.compute_object_features(points)])
    return np.concatenate(features)


def run_forest(row, train, test, seed):
    features, labels = compute_forest_features(row, train), get_labels(row, train)
    if row.is_per_point:
        features, labels = features[labels >= 0], labels[labels >= 0]
    predicted = forest.fit_forest(features, labels, seed).predict(
        compute_forest_features(row, test)
    )
    return {"score": compute_score(row, get_labels(row, test), predicted)}


def run_network(row, train, test, seed, weights):
    options = dict(row.options, init=weights, seed=seed)
    if row.is_per_point:
        model = fit_segmenter(train, **options)
        masks = [scan.valid_mask for scan in read_scans(row, test)]
        results = zip(model.predict(test), masks, strict=True)
        predicted = np.concatenate([x if mask is None else x[mask] for x, mask in results])
        return {"score": compute_score(row, get_labels(row, test), predicted)}
    model = fit_classifier(train, get_labels(row, train), **options)
    labels, _, _, unknown = zip(*model.predict(test), strict=True)
    in_feet = model.predict([scan.points / 0.3048 for scan in read_scans(row, test[::20])])
    return {
        "score": compute_score(row, get_labels(row, test), np.array(labels)),
        "pose": model.config.pose,
        "use_size": model.config.use_size,
        "unknown": 100 * np.mean(unknown),
        "unknown_in_feet": 100 * np.mean([prediction.unknown for prediction in in_feet]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--methods", nargs="+", default=["tiny", "forest"], help="weights, or forest"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/scans"))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*dropped")

    def get_result(name, method, seed):
        split = "validation" if args.validation else "test"
        path = args.out / split / f"{name}-{Path(method).stem}-{seed}.json"
        if not path.exists():
            inputs = ROWS[name], *split_files(args.data, ROWS[name], seed, args.validation), seed
            start = time.process_time()
            result = run_forest(*inputs) if method == "forest" else run_network(*inputs, method)
            write_json(result | {"cpu_seconds": time.process_time() - start}, path)
        return json.loads(path.read_text())

    print_header("Data set", *args.methods, "Marked unknown (%)")
    for name in args.only:
        results = [[get_result(name, m, seed) for seed in args.seeds] for m in args.methods]
        cells = [format_scores([result["score"] for result in cell]) for cell in results]
        unknown = [result["unknown"] for result in results[0] if "unknown" in result]
        print_row(name, *cells, format_scores(unknown) if unknown else "")


if __name__ == "__main__":
    main()
