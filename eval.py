"""Score a checkpoint, apply it to your own files, and plot its results.

    python eval.py score   CKPT --data PATH [--votes 10]    accuracy, mIoU or held-out loss
    python eval.py probe   CKPT --data PATH                 a linear probe on frozen features
    python eval.py embed   CKPT FILE... --out F.npz         arrays `features` and `files`
    python eval.py predict CKPT FILE...                     a class, or a label for every point
    python eval.py plot    FIGURE [CKPT] [--data PATH]      one figure
    python eval.py export  CKPT --out F.pt                  the backbone alone

CKPT is a checkpoint (ours or an official one), a run directory, or shipped weights such as `tiny`.
"""

from collections.abc import Callable
from pathlib import Path

from pcpn_mae import cli, figures, metrics, outputs, plotting
from pcpn_mae.checkpoint import extract_backbone, load_checkpoint, save_checkpoint
from pcpn_mae.config import Settings, reject_flags
from pcpn_mae.console import print_result, print_row
from pcpn_mae.datasets import get_labels
from pcpn_mae.errors import UserError
from pcpn_mae.evaluation import open_model, open_with_dataset, read_files
from pcpn_mae.io import find_unused_path
from pcpn_mae.presets import resolve_config, resolve_eval_config
from pcpn_mae.run_directory import read_log
from pcpn_mae.tasks import TASKS, evaluate


def score_checkpoint(flags: Settings, checkpoint: str) -> None:
    """Score a checkpoint on the clouds of a data set that it was not trained on."""
    with open_with_dataset(checkpoint, flags, tuple(TASKS)) as (predictor, dataset, config):
        if config.task != "pretrain" and not config.runtime.votes:
            reject_flags(flags, ["seed"], "without masking or --votes")
        scores = evaluate(predictor, dataset, config).scores
    print_result(scores | {"clouds": len(dataset.test)}, config.runtime.json)


def probe_backbone(flags: Settings, checkpoint: str) -> None:
    """Fit and score a linear classifier on a backbone's frozen features."""
    with open_with_dataset(checkpoint, flags, ()) as (predictor, dataset, config):
        if not dataset.train:
            raise UserError(f"{config.data.data} has no training clouds")
        train, test = predictor.embed(dataset.train), predictor.embed(dataset.test)
    logits = metrics.fit_linear_probe(train, get_labels(dataset.train), test, len(dataset.classes))
    scores = metrics.compute_class_scores(get_labels(dataset.test), logits, dataset.classes)
    print_result(scores, config.runtime.json)


def embed_files(flags: Settings, checkpoint: str, files: list[str]) -> None:
    """Save a feature vector for each file."""
    path = outputs.resolve_features_path(flags.get("out", ""))
    loaded = load_checkpoint(checkpoint)
    model = open_model(loaded, resolve_eval_config(loaded, flags))
    with read_files(model, files) as (paths, reader):
        if rows := list(model.iter_features(paths, reader)):
            if reader.stats.skipped_count:  # incomplete features never replace stored ones
                path = find_unused_path(path)
            print_result(outputs.write_features(path, rows, model), flags.get("json", False))


def predict_files(flags: Settings, checkpoint: str, files: list[str]) -> None:
    """Print each file's class, or save a label for each of its points."""
    directory = outputs.resolve_labels_directory(flags.get("out", ""))
    loaded = load_checkpoint(checkpoint)
    config = resolve_eval_config(loaded, flags)
    model, as_json = open_model(loaded, config), config.runtime.json
    category, ignore = config.runtime.category, flags.get("ignore", ())
    model.check_prediction(None, category, ignore)
    if loaded.task == "segment":
        with read_files(model, files) as (paths, reader):
            for result in model.iter_segmentations(paths, reader, category, ignore):
                with reader.handle_errors(result.name):
                    print_result(outputs.write_labels(directory, result, model.classes), as_json)
        return
    reject_flags(flags, ["out"], "to a classifier, whose predictions go to standard output")
    with read_files(model, files) as (paths, reader):
        for name, prediction in model.iter_predictions(paths, reader):
            if as_json:
                print_result({"file": name} | prediction._asdict(), as_json)
            else:
                print_row([name, *prediction[:2], *(["unknown"] if prediction.unknown else [])])


def plot_figure(flags: Settings, figure: str, checkpoints: list[str] | None = None) -> None:
    """Save one figure. `curves` takes one or more run directories."""
    path, names = outputs.resolve_figure_path(flags.get("out", ""), figure), checkpoints or []
    other_flags = [name for name in flags if name not in ("out", "json", "device")]
    if figure in figures.GENERATOR_FIGURES:
        accepted = ["seed", "frequency", "amplitude", "octaves"] if figure == "noise" else ["seed"]
        reject_flags(flags, [name for name in other_flags if name not in accepted], f"to {figure}")
        if names:
            raise UserError(f"plot {figure} takes no checkpoint")
        settings = flags | {"objective": "mae"}
        figures.plot_generated(path, figure, resolve_config("pretrain", settings, "pcpn"))
    elif figure == "curves" and names:
        reject_flags(flags, other_flags, "to curves")
        runs = [Path(name) if Path(name).is_dir() else Path(name).parent for name in names]
        plotting.plot_curves(path, {str(run): read_log(run) for run in runs})
    elif len(names) == 1:
        plot, tasks = figures.MODEL_FIGURES[figure]
        with open_with_dataset(names[0], flags, tasks) as opened:
            plot(path, figures.FigureInput(*opened))
    else:
        raise UserError(f"plot {figure} needs one checkpoint or run directory")
    if flags.get("json"):
        print_result({"out": str(path)}, as_json=True)


def export_backbone(flags: Settings, checkpoint: str) -> None:
    """Save a checkpoint's backbone alone."""
    path = outputs.resolve_backbone_path(flags.get("out", ""))
    save_checkpoint(extract_backbone(load_checkpoint(checkpoint)), path)
    print_result({"out": str(path)}, flags.get("json", False))


COMMANDS: dict[str, Callable[..., None]] = {
    "score": score_checkpoint,
    "probe": probe_backbone,
    "embed": embed_files,
    "predict": predict_files,
    "plot": plot_figure,
    "export": export_backbone,
}


def main(argv: list[str] | None = None) -> None:
    command, flags, arguments = cli.parse_eval_args(argv, __doc__, COMMANDS, figures.FIGURES)
    with cli.configure_console():
        COMMANDS[command](flags, **arguments)


if __name__ == "__main__":
    main()
