"""The content of each figure of `plot`. plotting.py draws them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import pcpn
from patches import group
from pcpn_mae import backend, metrics, plotting
from pcpn_mae.config import RunConfig
from pcpn_mae.datasets import Dataset
from pcpn_mae.datasets.generated import get_generator
from pcpn_mae.errors import UserError
from pcpn_mae.inference import Predictor, seed_device, use_eval_mode
from pcpn_mae.plotting import Panel
from pcpn_mae.preprocessing import Sample
from pcpn_mae.run_directory import read_log
from pcpn_mae.tasks import TASKS, Evaluation, evaluate

logger = logging.getLogger(__name__)

GENERATOR_FIGURES = ("noise", "solids", "jointed")


class FigureInput(NamedTuple):
    predictor: Predictor
    dataset: Dataset
    config: RunConfig
    outputs: Any = None  # for the whole test split, if it has been evaluated

    def sample_indices(self, count: int) -> list[int]:
        generator = torch.Generator().manual_seed(self.config.train.seed)
        return torch.randperm(len(self.dataset.test), generator=generator)[:count].tolist()

    def get_samples(self, indices: list[int]) -> list[Sample]:
        return [self.dataset.test[i] for i in indices]

    def get_outputs(self, indices: list[int]) -> Any:
        if self.outputs is not None and len(self.outputs) == len(self.dataset.test):
            return [self.outputs[i] for i in indices]
        subset = replace(self.dataset, test=self.get_samples(indices))
        return list(evaluate(self.predictor, subset, self.config.replace(votes=0)).outputs)


def get_block_labels(samples: list[Sample]) -> np.ndarray:
    return np.array([sample.label for sample in samples for _ in sample.lengths])


def plot_generated(path: Path, figure: str, config: RunConfig) -> None:
    noise = get_generator(replace(config.data, data="pcpn"))
    generator = {"noise": noise, "solids": pcpn.solids, "jointed": pcpn.jointed}[figure]
    panels = [Panel(x.numpy()) for x in generator(torch.arange(18), config.train.seed, 4096)]
    plotting.plot_clouds(path, {f"clouds {i}-{i + 5}": panels[i : i + 6] for i in (0, 6, 12)})


def plot_reconstruction(path: Path, source: FigureInput) -> None:
    predictor, config = source.predictor, source.config
    if config.train.objective != "mae":
        raise UserError("a reconstruction needs a model that was pre-trained with --objective mae")
    points = predictor.collate_inputs(source.get_samples(source.sample_indices(5)))[:5]
    points = points.to(predictor.device)
    seed_device(config.train.seed, predictor.device)
    with use_eval_mode(predictor.network):
        prediction, _, centres = predictor.network(points, config.train.mask_ratio)
    _, H, K, _ = prediction.shape
    patches = torch.cat([group(points, centres[:, :-H], K), prediction], 1) + centres[:, :, None]
    clouds = patches.flatten(1, 2).numpy(force=True)
    labels = (np.arange(clouds.shape[1]) >= clouds.shape[1] - H * K).astype(int)
    rows = {
        "input": [Panel(cloud) for cloud in points.numpy(force=True)],
        "visible patches": [Panel(cloud[labels == 0], labels[labels == 0]) for cloud in clouds],
        "reconstruction": [Panel(cloud, labels) for cloud in clouds],
    }
    plotting.plot_clouds(path, rows, ["visible", "reconstructed"])


def plot_features(path: Path, source: FigureInput) -> None:
    samples = source.get_samples(source.sample_indices(1000))
    features, labels = source.predictor.embed(samples).numpy(), get_block_labels(samples)
    plotting.plot_tsne(path, features, labels, source.dataset.classes, "features")


def plot_logits(path: Path, source: FigureInput) -> None:
    indices = source.sample_indices(1000)
    logits, labels = (
        np.stack(source.get_outputs(indices)),
        get_block_labels(source.get_samples(indices)),
    )
    plotting.plot_tsne(path, logits, labels, source.dataset.classes, "logits")


def plot_confusion(path: Path, source: FigureInput) -> None:
    test, classes = source.dataset.test, source.dataset.classes
    predicted = torch.stack(source.get_outputs(list(range(len(test))))).argmax(1)
    counts = metrics.compute_confusion(
        torch.tensor(get_block_labels(test)), predicted, len(classes)
    )
    plotting.plot_confusion(path, counts.numpy(), classes)


def plot_segmentation(path: Path, source: FigureInput) -> None:
    """Five objects, or the largest scene."""
    test, classes = source.dataset.test, source.dataset.classes
    largest = int(np.argmax([len(sample.points) for sample in test]))
    if len((scene := test[largest]).lengths) > 1:
        truth = scene.point_labels
        for other in source.dataset.train:  # a single scene's labels are split; show them all
            if other.points is scene.points:
                truth = np.maximum(truth, other.point_labels)
        labels = {"truth": truth, "predicted": source.get_outputs([largest])[0]}
        plotting.plot_scene(path, scene.scene_points, labels, classes)
        return
    indices = source.sample_indices(5)
    samples, predictions = source.get_samples(indices), source.get_outputs(indices)
    rows = {
        "truth": [Panel(sample.points, sample.point_labels) for sample in samples],
        "predicted": [Panel(s.points, x) for s, x in zip(samples, predictions, strict=True)],
    }
    plotting.plot_clouds(path, rows, classes)


class ModelFigure(NamedTuple):
    plot: Callable[[Path, FigureInput], None]
    tasks: tuple[str, ...]  # of the checkpoints that it accepts; empty if it needs only a backbone


MODEL_FIGURES = {
    "reconstruction": ModelFigure(plot_reconstruction, ("pretrain",)),
    "features": ModelFigure(plot_features, ()),
    "logits": ModelFigure(plot_logits, ("classify",)),
    "confusion": ModelFigure(plot_confusion, ("classify",)),
    "segmentation": ModelFigure(plot_segmentation, ("segment",)),
}
FIGURES = [*GENERATOR_FIGURES, "curves", *MODEL_FIGURES]


def plot_run_figures(
    directory: Path, predictor: Predictor, dataset: Dataset, config: RunConfig, result: Evaluation
) -> None:
    if not config.runtime.figures or config.data.way or not backend.is_main_process():
        return
    source = FigureInput(
        replace(predictor, shard_and_show_progress=False), dataset, config, result.outputs
    )
    has_figures = dataset.test and (config.task != "pretrain" or config.train.objective == "mae")
    try:
        if config.train.steps or config.train.epochs:
            plotting.plot_curves(directory / "curves.png", {str(directory): read_log(directory)})
        for name in TASKS[config.task].figures if has_figures else ():
            MODEL_FIGURES[name].plot(directory / f"{name}.png", source)
    except UserError as error:  # the run itself succeeded
        logger.info("no figure: %s", error)
