"""The networks: Point-MAE (PCPN §3.2), and PointGame (§III), which is three options of it.

They follow the papers' order: tokenizer, transformer, backbone, autoencoder, downstream heads.
Shapes: B clouds, N points, G patches, K points a patch, D channels. Requires torch and patches.py.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patches import (
    SPFH_BINS,
    fps,
    gather_points,
    group,
    interpolate_features,
    normals,
    random_mask,
    sort_visible_first,
    spfh,
)


@dataclass(frozen=True)
class Config:
    """Architecture hyperparameters. The defaults are the papers' Point-MAE."""

    width: int = 384  # D
    depth: int = 12
    decoder_depth: int = 4
    heads: int = 6
    point_width: int = 128  # C, the width of the tokenizer's first layer; later ones are multiples
    drop_path: float = 0.1
    patches: int = 64  # G
    patch_size: int = 32  # K
    # PointGame enables all three of these.
    descriptor: bool = False
    saliency: bool = False
    external_attention: bool = False

    def __post_init__(self) -> None:
        for name in "width depth decoder_depth heads point_width patches patch_size".split():
            size = getattr(self, name)
            if not isinstance(size, Integral) or int(size) < 1:
                raise ValueError(f"{name}={size!r} is invalid; expected a positive integer")
        if self.width % self.heads:
            raise ValueError(f"width={self.width} is not divisible by heads={self.heads}")
        if not 0 <= self.drop_path < 1:
            raise ValueError(f"drop_path={self.drop_path} is invalid; expected 0 <= drop_path < 1")


SIZES = {
    "base": Config(),
    "tiny": Config(width=192, depth=4, decoder_depth=2, heads=3, point_width=32, drop_path=0.0),
}
MODELS: dict[str, dict[str, Any]] = {  # each entry overrides fields of Config
    "point-mae": {},
    "pointgame": {"descriptor": True, "saliency": True, "external_attention": True},
}


def build_mlp(in_width: int, hidden_width: int, out_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_width, hidden_width), nn.GELU(), nn.Linear(hidden_width, out_width)
    )


def build_batch_norm_mlp(in_width: int, hidden_width: int, out_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_width, hidden_width),
        nn.BatchNorm1d(hidden_width),
        nn.ReLU(),
        nn.Linear(hidden_width, out_width),
    )


def init_position_mlp(mlp: nn.Sequential) -> None:
    """Ours, for pre-training. With std=0.02 the MLP starts small and linear, and learns slowly."""
    weight, bias = mlp[0].parameters()
    nn.init.normal_(weight, std=1.0)
    nn.init.normal_(bias, std=0.5)


def apply_per_point(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply `layer` to each row of x (M, K, C), so that BatchNorm averages over all M * K."""
    y = layer(x.flatten(0, 1))
    return y.view(x.shape[0], x.shape[1], y.shape[1])


def max_and_mean(tokens: Tensor) -> Tensor:
    """Concatenate the maximum and the mean over tokens: (B, G, D) -> (B, 2D)."""
    return torch.cat([tokens.amax(1), tokens.mean(1)], 1)


# The tokenizer maps each patch to a token (PointGame §III-A). Here M = B * G.


class Tokenizer(nn.Module):
    """PointGame's GATE, T = MaxPool(MLP(cat(S_T, P_T, D_T))).

    Without `saliency` and `descriptor` it is Point-MAE's mini-PointNet: S_T is then the maximum
    of P_T over the patch, and there is no D_T.
    """

    def __init__(self, config: Config):
        super().__init__()
        C = config.point_width
        width = C if config.saliency else 2 * C  # of P_T, and of S_T
        concatenated_width = 2 * width + (C if config.descriptor else 0)
        self.point_mlp = build_batch_norm_mlp(3, C, width)
        self.saliency = Saliency(width) if config.saliency else None
        self.descriptor_mlp = build_mlp(3 * SPFH_BINS, C, C) if config.descriptor else None
        self.token_mlp = build_batch_norm_mlp(concatenated_width, 4 * C, config.width)

    def forward(self, patches: Tensor, centres: Tensor) -> Tensor:
        """Patches (B, G, K, 3) and their centres (B, G, 3) -> tokens (B, G, D)."""
        B, G, K, _ = patches.shape
        P_T = apply_per_point(self.point_mlp, patches.flatten(0, 1))  # (M, K, width)
        S_T = self.saliency(P_T) if self.saliency else P_T.amax(1, keepdim=True).expand_as(P_T)
        features = [S_T, P_T]
        if self.descriptor_mlp:
            D_T = self.descriptor_mlp(compute_descriptors(patches, centres))
            features.append(D_T.expand(-1, K, -1))
        T = apply_per_point(self.token_mlp, torch.cat(features, 2)).amax(1)
        return T.view(B, G, -1)


def compute_descriptors(patches: Tensor, centres: Tensor) -> Tensor:
    """Eq. 1 for each patch: (B, G, K, 3), (B, G, 3) -> (M, 1, 3 * SPFH_BINS).

    Normals use only the patch's own points, so that masked patches cannot leak into them.
    """
    points = patches.flatten(0, 1)
    centroid = centres.mean(1, keepdim=True) - centres  # of the cloud, relative to each centre
    normal = normals(points, inside=centroid.view(-1, 1, 3)).type_as(points)
    return spfh(points, normal).type_as(points)[:, None]


class Saliency(nn.Module):
    """Eq. 2: reweight a patch's features by channel attention W_CA and spatial attention W_SA."""

    def __init__(self, width: int):
        super().__init__()
        self.channel = build_mlp(width, width // 4, width)
        self.spatial = build_mlp(1, 4, 1)

    def forward(self, P_T: Tensor) -> Tensor:
        """(M, K, C) -> (M, K, C)"""
        mean, maximum = P_T.mean(1, keepdim=True), P_T.amax(1, keepdim=True)  # over the points
        W_CA = torch.sigmoid(self.channel(mean) + self.channel(maximum))
        mean, maximum = P_T.mean(2, keepdim=True), P_T.amax(2, keepdim=True)  # over the channels
        W_SA = torch.sigmoid(self.spatial(mean) + self.spatial(maximum))
        return P_T * W_CA * W_SA


# The transformer (PointGame §III-B)


class SelfAttention(nn.Module):
    """Multi-head self-attention, softmax(q kᵀ / √d) v: (B, G, D) -> (B, G, D)."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))  # (B, G, 3, heads, d)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # each (B, heads, G, d)
        y = F.scaled_dot_product_attention(q, k, v)
        return self.proj(y.transpose(1, 2).flatten(2))


class ExternalAttention(nn.Module):
    """Attention over learned memory slots shared by all heads (Guo et al.): (B, G, D)."""

    def __init__(self, width: int, heads: int, slots: int = 64):
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)  # the softmax would cancel a bias
        self.proj = nn.Linear(width, width)
        self.keys = nn.Linear(width // heads, slots, bias=False)
        self.values = nn.Linear(slots, width // heads)

    def forward(self, x: Tensor) -> Tensor:
        q = self.query(x).unflatten(2, (self.heads, -1))  # (B, G, heads, d)
        scores = self.keys(q)  # (B, G, heads, slots)
        # A softmax over tokens, then division by the sum over slots. Log space needs no epsilon.
        weights = scores.log_softmax(1).softmax(3)
        return self.proj(self.values(weights).flatten(2))


class Block(nn.Module):
    """A pre-norm transformer block: (B, G, D) -> (B, G, D)."""

    def __init__(self, width: int, attention: nn.Module, drop_rate: float):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.mlp = build_mlp(width, 4 * width, width)
        self.keep_prob = 1 - drop_rate

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))

    def drop_path(self, branch: Tensor) -> Tensor:
        """Stochastic depth: in training, zero `branch` for random clouds and rescale the rest."""
        if not self.training or self.keep_prob == 1:
            return branch
        is_kept = torch.rand(branch.shape[0], 1, 1, device=branch.device) < self.keep_prob
        return branch * (is_kept / self.keep_prob)


class Transformer(nn.Module):
    """`depth` blocks with linearly increasing drop-path rates, then a LayerNorm."""

    def __init__(self, config: Config, depth: int, external_attention: bool = False):
        super().__init__()
        D = config.width
        attention = ExternalAttention if external_attention else SelfAttention
        rates = [config.drop_path * i / max(1, depth - 1) for i in range(depth)]
        self.blocks = nn.ModuleList(Block(D, attention(D, config.heads), rate) for rate in rates)
        self.norm = nn.LayerNorm(D)

    def forward(self, x: Tensor, position: Tensor, output_blocks: tuple[int, ...] = ()) -> Tensor:
        """Tokens and position embeddings (B, G, D) -> (B, G, D).

        The outputs of `output_blocks`, numbered from 1, are concatenated before the last block's
        along the channels. Each passes through the final LayerNorm.
        """
        x = x.float()  # the residual stream stays float32 under mixed precision
        outputs = []
        for number, block in enumerate(self.blocks, 1):
            x = block(x + position)  # positions are added before every block
            if number in output_blocks or number == len(self.blocks):
                outputs.append(self.norm(x))
        return torch.cat(outputs, 2)


class Backbone(nn.Module):
    """The tokenizer, position MLP and encoder, which transfer from pre-training to other tasks."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.tokenizer = Tokenizer(config)
        self.position = build_mlp(3, 128, config.width)
        self.encoder = Transformer(config, config.depth, config.external_attention)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                # With std=0.02, external attention over the memory slots would start uniform.
                is_memory = name.endswith(("keys", "values"))
                nn.init.normal_(layer.weight, std=0.125 if is_memory else 0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, points: Tensor, mask_ratio: float = 0.0) -> Tensor:
        """(B, N, 3) -> encoded tokens (B, G, D); fewer than G with a `mask_ratio`"""
        return self.encode(points, self.sample_centres(points, mask_ratio))

    def sample_centres(self, points: Tensor, mask_ratio: float = 0.0) -> Tensor:
        """Sample centres by FPS, and drop floor(mask_ratio * G) at random: (B, V, 3)."""
        G, K = self.config.patches, self.config.patch_size
        if points.ndim != 3 or points.shape[2] != 3 or points.shape[1] < max(G, K):
            expected = f"(B, N, 3) with N at least {max(G, K)}"
            raise ValueError(f"expected clouds of shape {expected}, not {tuple(points.shape)}")
        centres = gather_points(points, fps(points, G))
        if not mask_ratio:
            return centres
        if not 0 < mask_ratio < 1:
            raise ValueError(f"mask_ratio={mask_ratio} is invalid; expected 0 <= mask_ratio < 1")
        visible_count = G - int(mask_ratio * G)
        return sort_visible_first(centres, random_mask(centres, mask_ratio))[:, :visible_count]

    def tokenize(self, points: Tensor, centres: Tensor) -> Tensor:
        """Compute the tokens T of the patches around `centres` (B, G, 3): (B, G, D)."""
        return self.tokenizer(group(points, centres, self.config.patch_size), centres)

    def encode(
        self, points: Tensor, centres: Tensor, output_blocks: tuple[int, ...] = ()
    ) -> Tensor:
        """PointGame Eq. 3, T_E = Encoder(T, L_T), where L_T embeds the centres: (B, G, D)."""
        return self.encoder(self.tokenize(points, centres), self.position(centres), output_blocks)


# Pre-training (PCPN §3.2, PointGame §III-C). Of the G patches, V are visible and H are masked.
# Equation numbers are PointGame's.


class Reconstruction(NamedTuple):
    prediction: Tensor  # (B, H, K, 3) reconstructed patches, each relative to its centre
    target: Tensor  # (B, H, K, 3) ground-truth patches
    centres: Tensor  # (B, G, 3) the visible centres, then the masked ones


class Autoencoder(nn.Module):
    """Reconstructs the masked patches from the visible ones."""

    def __init__(self, config: Config):
        super().__init__()
        D = config.width
        self.backbone = Backbone(config)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, D))
        self.position = build_mlp(3, 128, D)
        self.decoder = Transformer(config, config.decoder_depth)
        self.head = nn.Linear(D, 3 * config.patch_size)
        for layer in self.decoder.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        # Ours. With the default, the first predictions are five times as large as a patch, and the
        # encoder collapses to a constant while they shrink.
        nn.init.normal_(self.head.weight, std=0.002)
        nn.init.normal_(self.head.bias, std=0.08)
        init_position_mlp(self.backbone.position)
        init_position_mlp(self.position)

    def forward(
        self, points: Tensor, mask_ratio: float = 0.6, mask: Tensor | None = None
    ) -> Reconstruction:
        """Mask patches of `points` (B, N, 3) at random, and reconstruct them.

        A boolean `mask` (B, G), true at the masked patches in FPS order, overrides `mask_ratio`.
        """
        config = self.backbone.config
        G = config.patches
        centres = self.backbone.sample_centres(points)
        H = int(mask_ratio * G) if mask is None else count_masked_patches(mask, centres)
        if not 0 < H < G:
            argument = f"mask_ratio={mask_ratio}" if mask is None else "mask"
            raise ValueError(f"{argument} masks {H} of {G} patches; expected 1 to {G - 1}")
        if mask is None:
            mask = random_mask(centres, mask_ratio)
        centres = sort_visible_first(centres, mask)
        visible, masked = centres[:, :-H], centres[:, -H:]
        prediction = self.decode(self.encode(points, visible), centres)
        return Reconstruction(prediction, group(points, masked, config.patch_size), centres)

    def encode(self, points: Tensor, visible: Tensor) -> Tensor:
        """Eq. 3: (B, V, D). Only visible patches are tokenized, so BatchNorm sees only them."""
        return self.backbone.encode(points, visible)

    def decode(self, T_E: Tensor, centres: Tensor) -> Tensor:
        """Encoded tokens (B, V, D) and all centres (B, G, 3) -> masked patches (B, H, K, 3)"""
        B, V, D = T_E.shape
        H = centres.shape[1] - V
        T_m = self.mask_token.expand(B, H, D)
        T_D = self.decoder(torch.cat([T_E, T_m], 1), self.position(centres))[:, V:]  # Eq. 4
        return self.head(T_D).unflatten(2, (-1, 3))  # Eq. 5


def count_masked_patches(mask: Tensor, centres: Tensor) -> int:
    """Return the count H that all rows of `mask` (B, G) must share. Synchronises with a GPU."""
    if mask.shape != centres.shape[:2]:
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {tuple(centres.shape[:2])}")
    counts = mask.count_nonzero(1).unique().tolist()
    if len(counts) != 1:
        raise ValueError(f"the rows of mask have {counts} masked patches; expected equal counts")
    return counts[0]


# Downstream tasks


class Classifier(nn.Module):
    """The `token` head is Point-MAE's: an MLP on a class token and the maximum of the others.

    The `mlp` and `linear` heads take the maximum and the mean of the tokens as input.
    """

    def __init__(self, config: Config, classes: int, head: str = "token"):
        super().__init__()
        if head not in ("token", "mlp", "linear"):
            raise ValueError(f"head={head!r} is invalid; expected 'token', 'mlp' or 'linear'")
        D = config.width
        self.backbone = Backbone(config)
        self.has_cls_token = head == "token"
        if self.has_cls_token:
            self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, D))
            self.cls_pos = nn.Parameter(0.02 * torch.randn(1, 1, D))
        self.head = (
            nn.Linear(2 * D, classes) if head == "linear" else build_classifier_head(2 * D, classes)
        )

    def forward(self, points: Tensor, mask_ratio: float = 0.0) -> Tensor:
        """(B, N, 3) -> logits (B, classes)"""
        return self.head(self.extract_features(points, mask_ratio))

    def extract_features(self, points: Tensor, mask_ratio: float = 0.0) -> Tensor:
        """Compute the input of the head: (B, N, 3) -> (B, 2D)."""
        if not self.has_cls_token:
            return max_and_mean(self.backbone(points, mask_ratio))
        B = points.shape[0]
        centres = self.backbone.sample_centres(points, mask_ratio)
        T = torch.cat([self.cls_token.expand(B, 1, -1), self.backbone.tokenize(points, centres)], 1)
        L_T = torch.cat([self.cls_pos.expand(B, 1, -1), self.backbone.position(centres)], 1)
        T_E = self.backbone.encoder(T, L_T)
        return torch.cat([T_E[:, 0], T_E[:, 1:].amax(1)], 1)


def build_classifier_head(in_width: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (in_width, 256):
        layers += [nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(256, classes))


class Segmenter(nn.Module):
    """Point-MAE's part segmenter. With `categories=0` it takes no object category."""

    def __init__(self, config: Config, classes: int, categories: int = 0):
        super().__init__()
        if config.depth < 3:
            raise ValueError(f"depth={config.depth} is invalid for a Segmenter; expected 3 or more")
        D, C = config.width, config.point_width
        self.backbone = Backbone(config)
        self.output_blocks = (config.depth // 3, 2 * config.depth // 3)  # 4 and 8 of 12
        self.classes, self.categories = classes, categories
        if categories:
            embedding = nn.Linear(categories, 64, bias=False)
            self.category = nn.Sequential(embedding, nn.BatchNorm1d(64), nn.LeakyReLU(0.2))
        # Feature propagation, to 1536 and then 1024 channels at base size.
        self.propagation_fc1 = nn.Linear(3 + 3 * D, 12 * C)
        self.propagation_norm1 = nn.BatchNorm1d(12 * C)
        self.propagation_fc2 = nn.Linear(12 * C, 8 * C)
        self.propagation_norm2 = nn.BatchNorm1d(8 * C)
        # The head, on those channels, the tokens' max and mean, and the category embedding.
        self.combine_fc = nn.Linear(8 * C + 6 * D + (64 if categories else 0), 4 * C)
        self.combine_norm = nn.BatchNorm1d(4 * C)
        self.head = nn.Sequential(nn.Dropout(0.5), *build_batch_norm_mlp(4 * C, 2 * C, classes))

    def forward(
        self, points: Tensor, category: Tensor | None = None, queries: Tensor | None = None
    ) -> Tensor:
        """Points (B, N, 3) and category indices (B,) -> logits (B, Q, classes).

        The logits are at `queries` (B, Q, 3), by default at `points`.
        """
        x, tokens = self.encode_queries(points, points if queries is None else queries)
        return self.classify_queries(x, tokens, category)

    def encode_queries(self, points: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return query features (B, Q, 12C) and the tokens of three blocks (B, G, 3D)."""
        centres = self.backbone.sample_centres(points)
        tokens = self.backbone.encode(points, centres, self.output_blocks)
        return self.propagate_tokens(queries, centres, tokens), tokens

    def propagate_tokens(self, queries: Tensor, centres: Tensor, tokens: Tensor) -> Tensor:
        """Project each query's xyz and its interpolated token: (B, Q, 12C)."""
        interpolated = interpolate_features(queries, centres, tokens)
        return self.propagation_fc1(torch.cat([queries, interpolated], 2))

    def classify_queries(self, x: Tensor, tokens: Tensor, category: Tensor | None) -> Tensor:
        """The results of `encode_queries` and category indices (B,) -> logits (B, Q, classes)."""
        cloud_features = max_and_mean(tokens)
        if self.categories:
            if category is None:
                raise ValueError(f"category is required, because categories={self.categories}")
            embedded = self.category(F.one_hot(category, self.categories).float())
            cloud_features = torch.cat([cloud_features, embedded], 1)
        return apply_per_point(self.head, self.combine_features(x, cloud_features))

    def combine_features(self, x: Tensor, cloud_features: Tensor) -> Tensor:
        """Finish the propagation of x (B, Q, 12C), and mix in `cloud_features`: (B, Q, 4C)."""
        x = apply_per_point(self.propagation_norm1, x).relu()
        x = apply_per_point(self.propagation_norm2, self.propagation_fc2(x)).relu()
        x = torch.cat([x, cloud_features[:, None].expand(-1, x.shape[1], -1)], 2)
        return apply_per_point(self.combine_norm, self.combine_fc(x)).relu()
