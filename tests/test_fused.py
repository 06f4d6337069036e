import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import models
import pcpn
from models import MODELS, SIZES, Autoencoder, Backbone, Classifier, Segmenter, Tokenizer
from pcpn_mae import fused
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.objectives import OBJECTIVES
from pcpn_mae.scan_segmenter import ScanSegmenter

SMALL = replace(SIZES["tiny"], width=48, depth=3, point_width=8, patches=16, drop_path=0.1)
POINTS = pcpn.solids(torch.arange(4), points=256)
NETWORKS = {  # name: (constructor, forward pass)
    "autoencoder": (Autoencoder, lambda network: network(POINTS).prediction),
    "classifier": (lambda config: Classifier(config, 5, "linear"), lambda network: network(POINTS)),
    "segmenter": (
        lambda config: Segmenter(config, 5, 4),
        lambda network: network(POINTS, torch.arange(4)),
    ),
    "scan_segmenter": (lambda config: ScanSegmenter(config, 5), lambda network: network(POINTS)),
}


def randomise_state(network):
    """Initial BatchNorm statistics and zero biases would hide errors."""
    for name, value in network.state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else value.normal_(0, 0.1)
        elif "tokenizer" in name and value.ndim:
            value.normal_(0, 0.3)
    return network


def get_fused_methods(network):
    names = [fusion.method_name for fusion in fused.FUSIONS]
    return {name for module in network.modules() for name in names if name in vars(module)}


def compute_results(network, forward):
    torch.manual_seed(1)
    output = forward(network)
    output.backward(torch.randn_like(output) / output.numel() ** 0.5)
    gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    return output, gradients, network.state_dict()


def assert_parity(network, forward, fused_methods):
    expected = compute_results(copy.deepcopy(network), forward)
    with use_fused_forward(network):
        assert get_fused_methods(network) == fused_methods
        assert_close(compute_results(network, forward), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "name, overrides",
    [(name, overrides) for name in NETWORKS for overrides in MODELS.values()]
    + [("autoencoder", {"descriptor": True}), ("autoencoder", {"saliency": True})],
)
def test_values_gradients_and_statistics_equal_the_plain_form(
    name, overrides, training, monkeypatch
):
    monkeypatch.setattr(fused.SparseLinearMax, "CHUNK_ELEMENTS", 5000)  # several chunks
    build_network, forward = NETWORKS[name]
    network = randomise_state(build_network(replace(SMALL, **overrides))).train(training)
    methods = {"propagate_tokens", "combine_features"} if "segmenter" in name else set()
    assert_parity(network, forward, {"forward", *methods})


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_linear_max_has_a_sparse_backward_in_either_precision(dtype, tolerance):
    layer = nn.Linear(16, 24)
    layer.weight.data = torch.randint(-4, 5, (24, 16)) / 4
    x = torch.randn(9, 32, 16).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        outputs = fused.linear_max(layer, x), F.linear(x, layer.weight).max(1).values + layer.bias
    assert "SparseLinearMax" in outputs[0].grad_fn.next_functions[0][0].name()
    weight, variables = torch.randn(9, 24), [x, *layer.parameters()]
    actual, expected = ([y, *torch.autograd.grad(y, variables, weight)] for y in outputs)
    assert_close(actual, expected, atol=4 * tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "edit",
    [
        lambda module, T: 1.001 * T,
        lambda module, T: F.dropout(T, 0.1, module.training),
        lambda module, T: T if module.training else -T,
        lambda module, T: T + module.token_mlp[3].bias,  # zero at initialisation
        lambda module, T: (T + T.detach()) / 2,
    ],
    ids=["scale", "train_only", "eval_only", "bias", "gradient_only"],
)
def test_an_edited_tokenizer_is_not_bypassed(edit, monkeypatch, caplog):
    forward = Tokenizer.forward
    monkeypatch.setattr(Tokenizer, "forward", lambda self, *args: edit(self, forward(self, *args)))
    assert_parity(Backbone(SMALL), lambda network: network(POINTS), set())
    assert "Tokenizer.forward runs in its slower plain form" in caplog.text


@pytest.mark.parametrize("method", ["propagate_tokens", "combine_features"])
def test_an_edited_segmenter_is_not_bypassed(method, monkeypatch, caplog):
    original = getattr(Segmenter, method)
    monkeypatch.setattr(Segmenter, method, lambda *args: original(*args).tanh())
    others = {"forward", "propagate_tokens", "combine_features"} - {method}
    segmenter = randomise_state(Segmenter(SMALL, 5)).eval()
    assert_parity(segmenter, lambda network: network(POINTS), others)
    assert f"Segmenter.{method}" in caplog.text


@pytest.mark.parametrize(
    "edit",
    [
        lambda tokenizer: tokenizer.point_mlp.__setitem__(2, nn.GELU()),
        lambda tokenizer: tokenizer.token_mlp.append(nn.ReLU()),
        lambda tokenizer: tokenizer.token_mlp.__setitem__(3, nn.Linear(32, 48, bias=False)),
    ],
)
def test_edited_layers_are_not_bypassed(edit, caplog):
    backbone = Backbone(SMALL)
    edit(backbone.tokenizer)
    assert_parity(backbone, lambda network: network(POINTS), set())
    assert "plain form" in caplog.text


@pytest.mark.parametrize("name, is_bypassed", [("point_mlp.2", True), ("saliency", False)])
def test_hooks_fire_once_and_only_on_the_callers_batch(name, is_bypassed, caplog):
    backbone, calls = Backbone(replace(SMALL, saliency=True)), []
    backbone.tokenizer.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    with use_fused_forward(backbone):
        backbone(POINTS)
    assert calls == [name] and ("has a hook" in caplog.text) == is_bypassed


def test_a_global_hook_sees_every_layer():
    backbone, called = Backbone(SMALL), []
    with (
        nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)),
        use_fused_forward(backbone),
    ):
        backbone(POINTS)
    assert backbone.tokenizer.point_mlp[0] in called


def test_entry_leaves_the_callers_state_unchanged():
    network = Segmenter(SMALL, 5).eval()
    state, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with use_fused_forward(network):
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_close(network.state_dict(), state, atol=0, rtol=0)
        assert all(parameter.grad is None for parameter in network.parameters())
        assert not any(module.training for module in network.modules())


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_entry_works_in_any_mode_and_on_frozen_parameters(context):
    with context():
        network = Segmenter(replace(SMALL, **MODELS["pointgame"]), 5).requires_grad_(False)
        with use_fused_forward(network):
            assert len(get_fused_methods(network)) == 3


def test_the_context_is_reentrant_and_restores_the_plain_form_after_an_error():
    backbone = Backbone(SMALL)
    with pytest.raises(ValueError, match="expected clouds"), use_fused_forward(backbone):
        with use_fused_forward(backbone):
            pass
        assert get_fused_methods(backbone) == {"forward"}
        backbone(POINTS[0])
    assert not get_fused_methods(backbone)


@pytest.mark.parametrize("name", [*OBJECTIVES, "scan_segmenter"])
def test_a_fused_step_compiles_to_one_graph(name, monkeypatch):
    config = replace(
        SMALL, patches=4, decoder_depth=1, **MODELS["pointgame" if name == "mae" else "point-mae"]
    )
    network = OBJECTIVES[name].network(config) if name in OBJECTIVES else ScanSegmenter(config, 5)

    def compute_loss(points):
        output = network(points)
        return OBJECTIVES[name].loss(*output[:2]) if name in OBJECTIVES else output.mean()

    with use_fused_forward(network):
        if name in OBJECTIVES:
            monkeypatch.setattr(models, "apply_per_point", None)  # only the plain form calls it
        losses = []
        for function in (
            compute_loss,
            torch.compile(compute_loss, fullgraph=True, backend="eager"),
        ):
            torch.manual_seed(0)
            losses.append(function(POINTS))
    assert_close(*losses, atol=1e-4, rtol=1e-4)
