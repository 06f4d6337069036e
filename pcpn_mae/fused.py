"""Faster, algebraically equal forms of the per-point layers in models.py.

    with use_fused_forward(network):
        logits = network(points)

Shapes: M sets of K points with C channels, and O output channels.
"""

import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models import Backbone, Segmenter, Tokenizer, compute_descriptors
from patches import find_three_nearest

logger = logging.getLogger(__name__)

HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Fused operations. Each docstring starts with the expression that it equals in value and gradient.


class DeferredLinear(NamedTuple):
    """`layer(x)`, left unevaluated so that `linear_cat` can merge it with the next layer."""

    layer: nn.Linear
    x: Tensor


type Operand = Tensor | DeferredLinear


def linear_cat(weight: Tensor, bias: Tensor, operands: list[Operand]) -> Tensor:
    """`linear(cat(operands))`, where an operand (M, 1, C) is broadcast to (M, K, C).

    W [a, b] = W_a a + W_b b, so a broadcast operand is multiplied once instead of K times.
    For a DeferredLinear, W (A x + c) = (W A) x + W c, so two layers cost as much as one.
    """
    widths = [
        x.layer.out_features if isinstance(x, DeferredLinear) else x.shape[2] for x in operands
    ]
    terms = []
    for operand, W in zip(operands, weight.split(widths, 1), strict=True):
        if isinstance(operand, DeferredLinear):
            terms.append(F.linear(operand.x, W @ operand.layer.weight))
            bias = bias + W @ operand.layer.bias
        else:
            terms.append(F.linear(operand, W))
    y = bias
    for term in sorted(terms, key=lambda term: term.shape[1]):  # broadcast terms first
        y = term.add_(y)
    return y


def linear_norm_relu(layer: nn.Linear, norm: nn.BatchNorm1d, operands: list[Operand]) -> Tensor:
    """`relu(norm(layer(cat(operands))))`. In eval mode, `norm` is folded into `layer`."""
    if norm.training:
        return norm_relu(norm, linear_cat(layer.weight, layer.bias, operands))
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = (layer.bias - norm.running_mean) * scale + norm.bias
    return linear_cat(layer.weight * scale[:, None], bias, operands).relu_()


def norm_relu(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    """`relu(norm(x))` with statistics over all M * K points."""
    return norm(x.flatten(0, 1)).relu_().view_as(x)


def linear_max(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x).amax(1)`: (M, K, C) -> (M, O). A tie gives its gradient to one point."""
    if not (torch.is_grad_enabled() and layer.weight.requires_grad):
        return F.linear(x, layer.weight).amax(1) + layer.bias
    if x.is_cpu and not torch.compiler.is_compiling():
        return SparseLinearMax.apply(x, layer.weight) + layer.bias
    return F.linear(x, layer.weight).max(1).values + layer.bias  # dense products suit a GPU


class SparseLinearMax(torch.autograd.Function):
    """`(x @ weight.T).amax(1)`, with a backward pass that does 1/K of the arithmetic.

    Only the argmax point of each channel has a gradient. Both products of the backward pass are
    therefore weighted sums of a few rows, which `embedding_bag` computes.
    """

    CHUNK_ELEMENTS = 2**19  # activations processed at a time, so that they stay in cache

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        _, K, C = x.shape
        ctx.chunk_size = max(1, SparseLinearMax.CHUNK_ELEMENTS // (K * C))
        weight = weight.to(x.dtype)
        maxima, indices = [], []
        for chunk in x.split(ctx.chunk_size):
            # Pooling channels-last images of K by 1 pixels is much faster than `max`.
            images = F.linear(chunk, weight)[:, :, None].permute(0, 3, 1, 2)
            maximum, index = F.max_pool2d(images, (K, 1), return_indices=True)
            maxima.append(maximum.flatten(1))
            indices.append(index.flatten(1).short())
        ctx.save_for_backward(x, weight, torch.cat(indices))
        return torch.cat(maxima)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, argmax = (saved.detach() for saved in ctx.saved_tensors)
        M, K, C = x.shape

        # A point's gradient sums the rows of `weight` over the channels whose argmax it is.
        channels = torch.from_numpy(argmax.numpy().argsort(kind="stable"))  # a radix sort on int16
        row_index = argmax + K * torch.arange(M)[:, None]  # (M, O) into the M * K points
        channel_counts = row_index.flatten().bincount(minlength=M * K)
        offsets = channel_counts.cumsum(0) - channel_counts
        scale = grad.gather(1, channels).flatten()
        grad_x = F.embedding_bag(
            channels.flatten(), weight, offsets, mode="sum", per_sample_weights=scale
        )

        # A channel's gradient sums the rows of x over its M argmax points.
        rows = x.reshape(M * K, C)
        grad_weight = torch.zeros(weight.shape, dtype=torch.promote_types(x.dtype, torch.float32))
        chunks = zip(row_index.split(ctx.chunk_size), grad.split(ctx.chunk_size), strict=True)
        for index, scale in chunks:
            grad_weight += F.embedding_bag(index.T, rows, mode="sum", per_sample_weights=scale.T)
        return grad_x.view_as(x), grad_weight


# Fused methods, each with the signature of the method that it replaces


def tokenize_patches(self: Any, patches: Tensor, centres: Tensor) -> Tensor:
    """`Tokenizer.forward`, without materialising the concatenation."""
    point_fc1, point_norm, _, point_fc2 = self.point_mlp
    token_fc1, token_norm, _, token_fc2 = self.token_mlp
    hidden = linear_norm_relu(point_fc1, point_norm, [patches.flatten(0, 1)])
    if self.saliency:
        S_T = self.saliency(point_fc2(hidden))
    else:
        S_T = linear_max(point_fc2, hidden)[:, None]
    operands: list[Operand] = [S_T, DeferredLinear(point_fc2, hidden)]
    if self.descriptor_mlp:
        operands.append(self.descriptor_mlp(compute_descriptors(patches, centres)))
    T = linear_max(token_fc2, linear_norm_relu(token_fc1, token_norm, operands))
    return T.unflatten(0, patches.shape[:2])


def propagate_tokens(self: Segmenter, queries: Tensor, centres: Tensor, tokens: Tensor) -> Tensor:
    """`Segmenter.propagate_tokens`, projecting the G tokens instead of the Q queries.

    Interpolation is a matrix A (B, Q, G) whose rows sum to one, so W (A t) + b = A (W t + b).
    """
    index, weight = find_three_nearest(queries, centres)
    A = weight.new_zeros(*queries.shape[:2], centres.shape[1]).scatter(2, index, weight)
    W_xyz, W_token = self.propagation_fc1.weight.split([3, tokens.shape[2]], 1)
    xyz_rows = W_xyz.T.expand(tokens.shape[0], 3, -1)
    token_rows = F.linear(tokens, W_token, self.propagation_fc1.bias)
    return torch.cat([queries, A], 2) @ torch.cat([xyz_rows, token_rows], 1)


def combine_features(self: Segmenter, x: Tensor, cloud_features: Tensor) -> Tensor:
    """`Segmenter.combine_features`, projecting `cloud_features` once for each cloud."""
    x = norm_relu(self.propagation_norm1, x)
    x = linear_norm_relu(self.propagation_fc2, self.propagation_norm2, [x])
    return linear_norm_relu(self.combine_fc, self.combine_norm, [x, cloud_features[:, None]])


class Fusion(NamedTuple):
    module_type: type[nn.Module]
    method_name: str
    function: Callable[..., Tensor]
    bypassed_layers: tuple[str, ...]  # whose parameters `function` reads without calling them
    get_input_shapes: Callable[[Any], list[tuple[int, ...]]]  # of a small batch, given the module


FUSIONS = [
    Fusion(
        Tokenizer,
        "forward",
        tokenize_patches,
        ("point_mlp", "token_mlp"),
        lambda _: [(2, 2, 16, 3), (2, 2, 3)],
    ),
    Fusion(
        Segmenter,
        "propagate_tokens",
        propagate_tokens,
        ("propagation_fc1",),
        lambda module: [(2, 4, 3), (2, 5, 3), (2, 5, 3 * module.backbone.config.width)],
    ),
    Fusion(
        Segmenter,
        "combine_features",
        combine_features,
        ("propagation_fc2", "propagation_norm2", "combine_fc", "combine_norm"),
        lambda module: [
            (2, 4, module.propagation_fc2.in_features),
            (2, module.combine_fc.in_features - module.propagation_fc2.out_features),
        ],
    ),
]

# Switching between the two forms


@contextmanager
def use_fused_forward(network: nn.Module) -> Iterator[None]:
    """Replace the plain methods in `network` by the fused ones until exit. Re-entrant.

    Each method is verified on entry. If it was edited, or a bypassed layer has a hook or was
    replaced, it stays plain and a warning is logged.
    """
    replaced = []
    try:
        for module in network.modules():
            for fusion in FUSIONS:
                name = fusion.method_name
                # An instance attribute is from an enclosing context, or is the user's override.
                if not isinstance(module, fusion.module_type) or name in vars(module):
                    continue
                if reason := find_incompatibility(module, fusion):
                    method = f"{type(module).__name__}.{name}"
                    logger.warning("%s runs in its slower plain form: %s", method, reason)
                else:
                    setattr(module, name, partial(fusion.function, module))
                    replaced.append((module, name))
        yield
    finally:
        for module, name in replaced:
            vars(module).pop(name, None)


def find_incompatibility(module: nn.Module, fusion: Fusion) -> str | None:
    """Return the reason why `fusion` cannot replace the method of `module`, or None."""
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOK_ATTRIBUTES):
        return "a global module hook is registered"
    try:
        for prefix in fusion.bypassed_layers:
            for name, layer in module.get_submodule(prefix).named_modules(prefix=prefix):
                is_standard = type(layer) in (nn.Sequential, nn.Linear, nn.BatchNorm1d, nn.ReLU)
                if not is_standard or "forward" in vars(layer):
                    return f"{name} is quantised or was replaced"
                if any(getattr(layer, hooks) for hooks in HOOK_ATTRIBUTES):
                    return f"{name} has a hook"
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            return None if are_outputs_equal(module, fusion) else "it differs from the fused form"
    except Exception as error:  # an edited module can fail in any way
        return f"the comparison with the fused form raised {error!r}"


def are_outputs_equal(module: nn.Module, fusion: Fusion) -> bool:
    """Compare both forms on a copy: values in eval mode, values and gradients in train mode."""
    shapes = fusion.get_input_shapes(module)
    inputs = [torch.randn(shape, dtype=torch.float64, device="cpu") for shape in shapes]
    module = copy_for_comparison(module)
    variables = [*module.parameters(), *(x.requires_grad_() for x in inputs)]
    results = []
    for method in (getattr(module, fusion.method_name), partial(fusion.function, module)):
        buffers = [buffer.clone() for buffer in module.buffers()]
        module.eval()
        with torch.no_grad():
            eval_output = method(*inputs)
        module.train()
        with torch.enable_grad():
            output = method(*inputs)
            gradients = torch.autograd.grad(output.sin().sum(), variables, allow_unused=True)
        results.append([eval_output, output, *(g for g in gradients if g is not None)])
        for buffer, saved in zip(module.buffers(), buffers, strict=True):
            buffer.copy_(saved)
    plain, fused = results
    return [x.shape for x in plain] == [x.shape for x in fused] and all(
        torch.dist(a, b) <= 1e-8 * (1 + a.norm()) for a, b in zip(plain, fused, strict=True)
    )


def copy_for_comparison(module: nn.Module) -> nn.Module:
    """Copy `module` to the CPU without its hooks or its backbone.

    The copy is float64, which autocast and TF32 leave exact. Its biases and BatchNorm statistics
    are random, because initial values of zero and one would hide differences.
    """
    backbones = [child for child in module.children() if isinstance(child, Backbone)]
    memo: dict[int, Any] = {id(backbone): None for backbone in backbones}
    children = [child for child in module.children() if child not in backbones]
    for layer in [module, *(layer for child in children for layer in child.modules())]:
        memo |= {id(getattr(layer, hooks)): OrderedDict() for hooks in HOOK_ATTRIBUTES}
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if not tensor.is_floating_point():
                memo[id(tensor)] = tensor.to("cpu", copy=True)
                continue
            value = tensor.detach().to("cpu", torch.float64, copy=True)
            if value.ndim <= 1:
                value.uniform_(0.1 if name == "running_var" else -1, 1)
            memo[id(tensor)] = nn.Parameter(value) if isinstance(tensor, nn.Parameter) else value
    return copy.deepcopy(module, memo)
