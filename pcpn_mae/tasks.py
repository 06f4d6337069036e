"""The tasks: each one's network, evaluation and figures. Their losses are in train.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data import CloudBatch, sample_points, scale_axes_and_translate
from models import Backbone, Classifier, Segmenter
from pcpn_mae import metrics
from pcpn_mae.checkpoint import Checkpoint, load_weights
from pcpn_mae.config import RunConfig
from pcpn_mae.datasets import Dataset, get_labels
from pcpn_mae.errors import UserError
from pcpn_mae.inference import ObjectClassifier, Predictor
from pcpn_mae.lda import LDAHead
from pcpn_mae.metrics import Scores
from pcpn_mae.multilayer import MultilayerClassifier
from pcpn_mae.objectives import OBJECTIVES
from pcpn_mae.preprocessing import collate_log_sizes, collate_samples
from pcpn_mae.preprocessing.features import get_feature_count
from pcpn_mae.scan_segmenter import ScanSegmenter


class Evaluation(NamedTuple):
    scores: Scores
    outputs: Any = None  # for each test sample, its logits or its predicted point labels


class Task(NamedTuple):
    description: str  # of its checkpoints
    build_network: Callable[[Checkpoint], nn.Module]
    get_head: Callable[[RunConfig], str]  # the value of `Checkpoint.head`
    evaluate: Callable[[Predictor, Dataset, RunConfig], Evaluation]
    figures: tuple[str, ...]  # plotted after training, if the checkpoint supports them


def build_pretrain_network(checkpoint: Checkpoint) -> nn.Module:
    if checkpoint.head not in OBJECTIVES:
        raise UserError(f"{checkpoint.path} has the unknown objective {checkpoint.head!r}")
    return OBJECTIVES[checkpoint.head].network(checkpoint.architecture)


def evaluate_pretraining(predictor: Predictor, dataset: Dataset, config: RunConfig) -> Evaluation:
    def compute_loss(points: Tensor) -> Tensor:
        output = predictor.network(points, config.train.mask_ratio)
        loss = OBJECTIVES[config.train.objective].loss(output.prediction, output.target)
        return loss.expand(len(points))

    points = predictor.collate_inputs(dataset.test)
    losses = predictor.map_batches(compute_loss, points, seed=config.train.seed)
    return Evaluation({"held_out_loss": losses.mean().item()})


def build_classifier(checkpoint: Checkpoint) -> nn.Module:
    if checkpoint.head == "multilayer":
        return MultilayerClassifier(checkpoint.architecture, len(checkpoint.classes))
    return Classifier(checkpoint.architecture, len(checkpoint.classes), checkpoint.head)


def evaluate_classifier(predictor: Predictor, dataset: Dataset, config: RunConfig) -> Evaluation:
    N, votes = config.preprocess.points, config.runtime.votes

    def average_votes(batch: CloudBatch, log_sizes: Tensor) -> Tensor:
        """Point-MAE's voting: the mean logits of random, augmented samples."""
        samples = (scale_axes_and_translate(sample_points(batch, N)) for _ in range(votes))
        return torch.stack([predictor.network(points, log_sizes) for points in samples]).mean(0)

    batch, logits = collate_samples(dataset.test, N), predictor.classify(dataset.test)[0]
    scores = metrics.compute_class_scores(batch.labels, logits, dataset.classes)
    if votes:
        unvoted = {f"unvoted_{name}": scores[name] for name in ("accuracy", "class_accuracy")}
        log_sizes = collate_log_sizes(dataset.test)
        voted = predictor.map_batches(average_votes, batch, log_sizes, seed=config.train.seed)
        scores = metrics.compute_class_scores(batch.labels, voted, dataset.classes) | unvoted
    return Evaluation(scores, logits)


def build_segmenter(checkpoint: Checkpoint) -> nn.Module:
    arguments = checkpoint.architecture, len(checkpoint.classes), len(checkpoint.categories)
    if checkpoint.head != "scan":
        return Segmenter(*arguments)
    config = checkpoint.config.preprocess
    feature_count = get_feature_count(len(config.attributes), config.context_features)
    return ScanSegmenter(*arguments, feature_count, with_geometry=not config.context_features)


def evaluate_segmenter(predictor: Predictor, dataset: Dataset, config: RunConfig) -> Evaluation:
    predictions = predictor.segment(dataset.test, dataset.categories)
    confusions = (
        metrics.compute_confusion(
            torch.tensor(sample.row_labels),
            torch.from_numpy(labels[sample.inverse_index]),
            len(dataset.classes),
        )
        for sample, labels in zip(dataset.test, predictions, strict=True)
    )
    if dataset.categories:
        stacked, category = torch.stack(list(confusions)), get_labels(dataset.test)
        scores = metrics.compute_part_scores(stacked, category, dataset.categories)
    else:
        scores = metrics.compute_scene_scores(sum(confusions, torch.tensor(0)), dataset.classes)
    return Evaluation(scores, predictions)


TASKS = {
    "pretrain": Task(
        "a pre-trained model",
        build_pretrain_network,
        lambda config: config.train.objective,
        evaluate_pretraining,
        ("reconstruction",),
    ),
    "classify": Task(
        "a classifier",
        build_classifier,
        lambda config: config.model.freeze or config.model.head,
        evaluate_classifier,
        ("confusion", "logits"),
    ),
    "segment": Task(
        "a segmenter",
        build_segmenter,
        lambda config: "scan" if config.model.scan_segmenter else "",
        evaluate_segmenter,
        ("segmentation",),
    ),
}


class BackboneOnly(nn.Module):
    def __init__(self, backbone: Backbone):
        super().__init__()
        self.backbone = backbone


def build_model(checkpoint: Checkpoint) -> Any:
    """The network that `checkpoint` describes, with its weights if it has any."""
    try:
        if checkpoint.task == "backbone":
            model: nn.Module = BackboneOnly(Backbone(checkpoint.architecture))
        else:
            model = TASKS[checkpoint.task].build_network(checkpoint)
    except ValueError as error:  # an architecture that the network does not support
        raise UserError(str(error)) from None
    if checkpoint.weights:
        load_weights(model, checkpoint)
    return model


def wrap_for_inference(model: nn.Module, checkpoint: Checkpoint, pose: str) -> nn.Module:
    """`model`, or for a classifier the module that also applies the flips and the LDA head."""
    if not isinstance(model, Classifier):
        return model
    lda = LDAHead(**checkpoint.lda).float() if checkpoint.lda else None
    return ObjectClassifier(model, pose, lda).to(next(model.parameters()).device)


def evaluate(predictor: Predictor, dataset: Dataset, config: RunConfig) -> Evaluation:
    """Score the test split. Without test clouds, the scores are empty."""
    return (
        TASKS[config.task].evaluate(predictor, dataset, config) if dataset.test else Evaluation({})
    )


def require_task(checkpoint: Checkpoint, *tasks: str) -> None:
    if checkpoint.task not in tasks:
        actual = (
            TASKS[checkpoint.task].description if checkpoint.task in TASKS else "a bare backbone"
        )
        expected = " or ".join(TASKS[task].description for task in tasks)
        raise UserError(f"{checkpoint.path} is {actual}, and this needs {expected}")
