"""AdamW and Muon, in a form that a CUDA graph can capture."""

from functools import partial

import torch
from torch import Tensor, nn

MUON_MOMENTUM = 0.95
MUON_MIN_DIMENSION = 32  # a narrower matrix, such as one whose input is xyz, uses AdamW


def build_optimizer(
    model: nn.Module,
    device: torch.device,
    *,
    lr: float,
    weight_decay: float,
    use_muon: bool,
    backbone_lr_scale: float,
    precision: str,
) -> torch.optim.AdamW:
    """Build AdamW over the trainable parameters, with `weight_decay` on matrices only.

    With `use_muon`, a step pre-hook updates the hidden matrices by Muon instead, computing in
    `precision` ("float32" or "bfloat16"). The backbone's rate is `lr * backbone_lr_scale`.
    """
    parameters_by_key: dict[tuple[bool, float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim == 2
            lr_scale = backbone_lr_scale if name.startswith("backbone.") else 1.0
            is_muon = use_muon and is_matrix and _is_hidden_matrix(name, parameter)
            parameters_by_key.setdefault((is_matrix, lr_scale, is_muon), []).append(parameter)

    is_cuda = device.type == "cuda"  # a CUDA graph reads the learning rate from a device tensor
    groups = []
    for key in sorted(parameters_by_key, reverse=True):  # checkpoints store state in this order
        is_matrix, lr_scale, is_muon = key
        group = {
            "params": parameters_by_key[key],
            "weight_decay": weight_decay if is_matrix else 0.0,
            "lr": torch.zeros((), device=device if is_cuda else "cpu"),
            "lr_scale": lr_scale,
            "use_muon": is_muon,
        }
        groups.append(group)
    optimizer = torch.optim.AdamW(groups, fused=True, capturable=is_cuda)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    optimizer.register_step_pre_hook(partial(_step_muon, dtype))
    set_learning_rate(optimizer, lr)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Set each group's rate to `lr` times its `lr_scale`, in place."""
    for group in optimizer.param_groups:
        group["lr"].fill_(lr * group["lr_scale"])


def _is_hidden_matrix(name: str, matrix: Tensor) -> bool:
    """Select the layers of the backbone and the decoder, and the first layer of an MLP head."""
    is_hidden = name.startswith(("backbone.", "decoder.")) or name.endswith(".0.weight")
    return is_hidden and min(matrix.shape) >= MUON_MIN_DIMENSION


@torch.no_grad()
def _step_muon(dtype: torch.dtype, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Update the Muon groups by their orthogonalised momentum (Jordan et al. 2024).

    Their gradients are then set to None, so that AdamW skips them. `torch.optim.Muon` always
    computes in bfloat16, which is very slow on a CPU without hardware support; this uses `dtype`.
    """
    for group in optimizer.param_groups:
        for W in group["params"]:
            if not group["use_muon"] or W.grad is None:
                continue
            state = optimizer.state[W]
            if not state:  # AdamW expects a `step` in every state that it loads
                state.update(momentum=torch.zeros_like(W), step=torch.zeros(()))
            state["momentum"].lerp_(W.grad, 1 - MUON_MOMENTUM)
            nesterov_update = W.grad.lerp(state["momentum"], MUON_MOMENTUM)
            direction = orthogonalise_matrix(nesterov_update.to(dtype)).float()
            scale = 0.2 * max(W.shape) ** 0.5  # matches AdamW's update RMS, so they share a rate
            W -= group["lr"] * (scale * direction + group["weight_decay"] * W)
            W.grad = None


def orthogonalise_matrix(X: Tensor) -> Tensor:
    """Map X = U S Vᵀ to approximately U Vᵀ, by five Newton-Schulz iterations."""
    if X.shape[0] > X.shape[1]:
        return orthogonalise_matrix(X.T).T
    X = X / (X.norm() + 1e-7)
    for _ in range(5):  # each maps a singular value s to 3.4445 s - 4.775 s³ + 2.0315 s⁵
        A = X @ X.T
        X = X.addmm(A.addmm(A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
    return X
