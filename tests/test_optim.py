import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from models import SIZES, Classifier, Segmenter
from pcpn_mae.objectives import Survey
from pcpn_mae.optim import build_optimizer, orthogonalise_matrix, set_learning_rate


def make_optimizer(model, **overrides):
    options = dict(lr=0.01, weight_decay=0.1, use_muon=False, backbone_lr_scale=1.0)
    return build_optimizer(model, torch.device("cpu"), precision="float32", **options | overrides)


def run_steps(model, optimizers, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()


def test_adamw_decays_only_matrices_and_scales_the_backbone_rate():
    model = nn.ModuleDict({"backbone": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    reference = copy.deepcopy(model)
    optimizer = make_optimizer(model, backbone_lr_scale=0.5)
    set_learning_rate(optimizer, 0.2)
    groups = [
        {"params": [parameter], "lr": lr, "weight_decay": decay}
        for layer, lr in [(reference.backbone, 0.1), (reference.head, 0.2)]
        for parameter, decay in [(layer.weight, 0.1), (layer.bias, 0)]
    ]
    run_steps(model, [optimizer], range(3))
    run_steps(reference, [torch.optim.AdamW(groups)], range(3))
    assert_close(model.state_dict(), reference.state_dict())


def test_muon_against_torch():
    model = nn.ModuleDict({"backbone": nn.Linear(32, 64, bias=False)})
    reference, initial = copy.deepcopy(model), model.backbone.weight.detach().clone()
    muon = torch.optim.Muon(reference.parameters(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    run_steps(model, [make_optimizer(model, use_muon=True)], range(3))
    run_steps(reference, [muon], range(3))
    error = torch.dist(model.backbone.weight, reference.backbone.weight)
    assert error < 0.05 * torch.dist(reference.backbone.weight, initial)  # torch uses bfloat16


@pytest.mark.parametrize("shape", [(32, 80), (80, 32)])
def test_orthogonalise_matrix_against_the_svd(shape):
    X = torch.randn(shape)
    U, _, Vh = torch.linalg.svd(X, full_matrices=False)
    S = U.T @ orthogonalise_matrix(X) @ Vh.T
    assert_close(S, S.diag().diag(), atol=1e-4, rtol=0)
    assert (S.diag() - 1).abs().max() < 0.35


@pytest.mark.parametrize(
    "build_network, expected_heads",
    [
        (lambda config: Classifier(config, 40), {"head.0"}),
        (lambda config: Segmenter(config, 50, 16), set()),
        (Survey, {"local_occupancy_head.0", "cylindrical_head.0", "global_occupancy_head.0"}),
    ],
)
def test_muon_selects_hidden_matrices(build_network, expected_heads):
    model = build_network(replace(SIZES["tiny"], depth=3))
    names = {
        parameter: name.removesuffix(".weight") for name, parameter in model.named_parameters()
    }
    [group] = [g for g in make_optimizer(model, use_muon=True).param_groups if g["use_muon"]]
    selected = {names[parameter] for parameter in group["params"]}
    heads = {name for name in selected if not name.startswith(("backbone", "decoder"))}
    assert heads == expected_heads
    assert "backbone.tokenizer.point_mlp.3" in selected
    assert "backbone.tokenizer.point_mlp.0" not in selected


def test_a_restored_optimizer_continues_exactly():
    model = nn.ModuleDict({"backbone": nn.Linear(32, 32), "head": nn.Linear(32, 2)})
    optimizer = make_optimizer(model, use_muon=True)
    run_steps(model, [optimizer], range(2))
    resumed = copy.deepcopy(model)
    restored = make_optimizer(resumed, use_muon=True)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(model, [optimizer], range(2, 4))
    run_steps(resumed, [restored], range(2, 4))
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
