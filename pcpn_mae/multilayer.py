"""Our classifier on features from several depths of the backbone, which is in neither paper.

Shapes: B clouds, N points, G patches, D channels, L pooled layers (5 for a depth of 4 or more).
"""

import torch
from torch import Tensor, nn

from models import Backbone, Classifier, Config, max_and_mean


def get_output_block_numbers(depth: int) -> tuple[int, ...]:
    """Return the number of the last block in each quarter of the encoder, counting from 1."""
    return tuple(sorted({depth * quarter // 4 for quarter in (1, 2, 3, 4)} - {0}))


def pool_multilayer_features(backbone: Backbone, points: Tensor, centres: Tensor) -> Tensor:
    """Pool the tokens before the encoder and after each quarter of it: (B, 2 L D)."""
    tokens = backbone.tokenize(points, centres)
    output_blocks = get_output_block_numbers(backbone.config.depth)
    encoded = backbone.encoder(tokens, backbone.position(centres), output_blocks)
    return max_and_mean(torch.cat([tokens, encoded], 2))


class MultilayerClassifier(Classifier):
    """A linear head on the standardised result of `pool_multilayer_features`."""

    def __init__(self, config: Config, classes: int):
        super().__init__(config, classes, "linear")
        layer_count = 1 + len(get_output_block_numbers(config.depth))
        feature_count = 2 * layer_count * config.width
        output_layer = nn.Linear(feature_count, classes)
        nn.init.zeros_(output_layer.weight)  # random weights would perturb a pre-trained backbone
        self.head = nn.Sequential(nn.BatchNorm1d(feature_count), nn.Dropout(0.3), output_layer)

    def extract_features(self, points: Tensor, mask_ratio: float = 0.0) -> Tensor:
        """(B, N, 3) -> (B, 2 L D)"""
        return pool_multilayer_features(
            self.backbone, points, self.backbone.sample_centres(points, mask_ratio)
        )
