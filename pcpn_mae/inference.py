"""Running a network on preprocessed samples, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data import CloudBatch
from models import Backbone, Classifier, max_and_mean
from patches import fps, gather_points
from pcpn_mae import backend, metrics
from pcpn_mae.config import PreprocessConfig
from pcpn_mae.console import create_progress_bar
from pcpn_mae.lda import Examples, LDAHead
from pcpn_mae.multilayer import pool_multilayer_features
from pcpn_mae.preprocessing import Sample, collate_log_sizes, collate_samples, scenes
from pcpn_mae.preprocessing.objects import average_over_flips

CONFIDENCE_THRESHOLD = 0.99  # a point with a label this likely is left out of later grids


class ObjectClassifier(nn.Module):
    """A trained classifier, whose logits are those that `predict` reports.

    They are averaged over the flips of `pose`, and come from the LDA head if there is one.
    """

    def __init__(self, classifier: Classifier, pose: str, lda: LDAHead | None):
        super().__init__()
        self.classifier, self.pose, self.lda = classifier, pose, lda

    @property
    def backbone(self) -> Backbone:
        return self.classifier.backbone

    def forward(self, points: Tensor, log_sizes: Tensor | None = None) -> Tensor:
        """Points (B, N, 3) and, if size is used, log extents (B, 3) -> logits (B, classes)."""
        if self.lda is None:
            return average_over_flips(self.classifier, self.pose, points)
        if log_sizes is None and len(self.lda.size_std):
            raise ValueError("this classifier uses size; pass the log_sizes from `preprocess` too")
        features = extract_lda_features(self.backbone, self.pose, points)
        with torch.autocast(points.device.type, enabled=False):
            return self.lda(features, log_sizes)


def extract_lda_features(backbone: Backbone, pose: str, points: Tensor) -> Tensor:
    """`pool_multilayer_features`, averaged over the flips of `pose`."""
    centres = backbone.sample_centres(points)
    return average_over_flips(partial(pool_multilayer_features, backbone), pose, points, centres)


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module's mode is restored on exit."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def seed_device(seed: int, device: torch.device) -> None:
    """`torch.manual_seed`, which a run on the CPU must not apply to the caller's GPUs."""
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)


@dataclass(frozen=True)
class Predictor:
    """A network with its preprocessing. Results are on the CPU, with a row for each block."""

    network: Any  # a module with a `backbone`
    config: PreprocessConfig
    precision: str = "float32"
    shard_and_show_progress: bool = False  # over torchrun's processes, which hold the same data

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def map_batches(
        self, function: Callable[..., Tensor], *inputs: Tensor | CloudBatch, seed: int | None = None
    ) -> Tensor:
        """Concatenate `function` of each batch of `inputs`. A random function needs a `seed`."""
        device = self.device
        batch_size = backend.get_inference_batch_size(self.network.backbone.config, device)
        if seed is not None:
            batch_size = 32  # the random draws must not depend on the device
        starts = range(0, len(inputs[0]), batch_size)

        def run_batch(start: int) -> Tensor:
            if seed is not None:
                seed_device(seed + start, device)
            return function(*(x[start : start + batch_size].to(device) for x in inputs)).cpu()

        with use_eval_mode(self.network), backend.optimized_forward(device, self.precision):
            if not self.shard_and_show_progress:
                return torch.cat([run_batch(start) for start in starts])
            with create_progress_bar("evaluating", len(starts), "batch") as bar:

                def run_and_count(start: int) -> Tensor:
                    bar.update(backend.WORLD_SIZE)
                    return run_batch(start)

                return torch.cat(backend.distributed_map(run_and_count, starts))

    def collate_inputs(self, samples: Sequence[Sample]) -> Tensor:
        """(B, N, 3)"""
        return collate_samples(samples, self.config.points).points[:, : self.config.points]

    # Any network

    def embed(self, samples: Sequence[Sample]) -> Tensor:
        """The maximum and mean of the tokens: (B, 2D)."""
        backbone = self.network.backbone

        def embed_batch(points: Tensor) -> Tensor:
            def pool_tokens(points: Tensor, centres: Tensor) -> Tensor:
                return max_and_mean(backbone.encode(points, centres))

            centres = backbone.sample_centres(points)
            return average_over_flips(pool_tokens, self.config.pose, points, centres)

        return self.map_batches(embed_batch, self.collate_inputs(samples))

    def encode_tokens(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Tokens (B, G, D), and the indices (B, G) of their centres in the padded blocks."""
        points = self.collate_inputs(samples)
        index = fps(points, self.config.patches)
        encode = partial(average_over_flips, self.network.backbone.encode, self.config.pose)
        return self.map_batches(encode, points, gather_points(points, index)), index

    def extract_examples(self, samples: Sequence[Sample]) -> Examples:
        """The inputs of an LDA head."""
        extract = partial(extract_lda_features, self.network.backbone, self.config.pose)
        features = self.map_batches(extract, self.collate_inputs(samples))
        log_sizes = collate_log_sizes(samples)[:, : 3 if self.config.use_size else 0]
        rows = [(s.label, s.group_id) for s in samples for _ in s.lengths]
        return Examples(features, log_sizes, *torch.tensor(rows).T)

    # An ObjectClassifier

    def classify(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Logits (B, classes), and a mask (B,) of unknown objects, which only LDA detects."""
        if (lda := self.network.lda) is None:
            logits = self.map_batches(self.network, self.collate_inputs(samples))
            return logits, torch.zeros(len(logits), dtype=torch.bool)
        inputs = [tensor.to(self.device) for tensor in self.extract_examples(samples)[:2]]
        return lda(*inputs).cpu(), lda.find_unknown(*inputs).cpu()

    # A segmenter

    def segment(self, samples: Sequence[Sample], categories: dict[str, int]) -> list[np.ndarray]:
        """Each sample's predicted classes (S,). With `categories`, only its category's parts."""
        if self.config.block and self.config.shifted_grids:
            return [self.segment_scene(sample) for sample in samples]

        def label_batch(batch: CloudBatch) -> Tensor:
            return self.compute_probabilities(batch, 0, categories).argmax(2).short()

        batch = collate_samples(samples, self.config.points)
        labels = self.map_batches(label_batch, batch)[batch.valid_mask]
        return [x.numpy() for x in labels.split([len(sample.points) for sample in samples])]

    def segment_scene(self, sample: Sample) -> np.ndarray:
        """Sum the probabilities over shifted grids, to reduce errors at block boundaries."""
        scene, N = scenes.merge_blocks(sample), self.config.points
        total = torch.zeros(len(scene.points), self.network.classes)
        label_queries = partial(self.compute_probabilities, query_start=N, categories={})
        for grid_index in range(self.config.shifted_grids):
            # On the first grid, `total` is zero and every point is a query.
            query_mask = (total.amax(1) <= CONFIDENCE_THRESHOLD * total.sum(1)).numpy()
            for batch, index in scenes.iter_grid_batches(scene, grid_index, query_mask, N):
                total[index] += self.map_batches(label_queries, batch)[batch.valid_mask[:, N:]]
        return total.argmax(1).short().numpy()

    def compute_probabilities(
        self, batch: CloudBatch, query_start: int, categories: dict[str, int]
    ) -> Tensor:
        """(B, Q, classes) at each row's points from `query_start` on. Its first N are the input."""
        features = batch.point_features[:, query_start:]
        extra_inputs = [features] if features.shape[2] else []

        def compute_for_flip(points: Tensor, queries: Tensor) -> Tensor:
            logits = self.network(points, batch.labels, queries, *extra_inputs).float()
            if categories:
                allowed = metrics.get_part_mask(categories).to(logits.device)[batch.labels]
                logits = logits.masked_fill(~allowed[:, None], -torch.inf)
            return logits.softmax(2)

        points, queries = batch.points[:, : self.config.points], batch.points[:, query_start:]
        return average_over_flips(compute_for_flip, self.config.pose, points, queries)
