import warnings
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import models
import pcpn
from losses import chamfer
from models import MODELS, SIZES, Autoencoder, Backbone, Classifier, Config, Segmenter
from patches import group, normals, random_mask, spfh
from pcpn_mae import load
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.scan_segmenter import ScanSegmenter, compute_geometry_features

SMALL = replace(SIZES["tiny"], width=48, point_width=8, patches=16)
MINIMAL = replace(SMALL, depth=1, patches=4)
POINTS = pcpn.solids(torch.arange(4), points=256)


def test_parameter_counts_are_the_official_ones():
    with torch.device("meta"):
        networks = Autoencoder(Config()), Classifier(Config(), 40), Segmenter(Config(), 50, 16)
    assert [sum(p.numel() for p in n.parameters()) for n in networks] == [
        29_006_432,
        22_099_752,
        27_063_730,
    ]


@pytest.mark.parametrize("context", [nullcontext, use_fused_forward], ids=["plain", "fused"])
@torch.no_grad()
def test_parity_with_the_official_code(official_files, shared, context, caplog):
    arrays = np.load(shared / "reference/expected.npz")
    expected = {key: torch.from_numpy(value) for key, value in arrays.items()}
    autoencoder = load(official_files["pretrain"], "cpu").network
    classifier = load(official_files["classifier"], "cpu").network
    segmenter = load(official_files["segmenter"], "cpu", points=2048).network
    points, category = expected["points"], expected["part_category"].long()
    with context(autoencoder), context(classifier), context(segmenter):
        prediction, target, _ = autoencoder(points, mask=expected["mask"])
        actual = {
            "centres": autoencoder.backbone.sample_centres(points),
            "tokens": autoencoder.backbone(points),
            "reconstruction": prediction,
            "loss": chamfer(prediction, target),
            "class_logits": classifier(points),
            "part_log_probs": segmenter(expected["part_points"], category).log_softmax(2),
        }
    assert "plain form" not in caplog.text
    assert_close(actual, {key: expected[key] for key in actual}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("descriptor", [False, True])
@pytest.mark.parametrize("saliency", [False, True])
def test_tokenizer_against_the_papers_equations(descriptor, saliency, training):
    config = replace(SMALL, descriptor=descriptor, saliency=saliency)
    tokenizer, centres = models.Tokenizer(config).train(training), POINTS[:1, :16]
    [x] = patches = group(POINTS[:1], centres, 32)

    def apply_mlp(mlp, x):
        return mlp[3](mlp[1](mlp[0](x).mT).mT.relu())

    P_T = apply_mlp(tokenizer.point_mlp, x)
    features = [P_T.amax(1, keepdim=True).expand_as(P_T), P_T]
    if saliency:
        channel, spatial = tokenizer.saliency.channel, tokenizer.saliency.spatial
        W_CA = (channel(P_T.mean(1)) + channel(P_T.amax(1))).sigmoid()
        W_SA = (spatial(P_T.mean(2)[..., None]) + spatial(P_T.amax(2)[..., None])).sigmoid()
        features[0] = P_T * W_CA[:, None] * W_SA
    if descriptor:
        normal = normals(x, inside=(centres.mean(1) - centres[0])[:, None])
        features.append(tokenizer.descriptor_mlp(spfh(x, normal))[:, None].expand(-1, 32, -1))
    expected = apply_mlp(tokenizer.token_mlp, torch.cat(features, 2)).amax(1)
    assert_close(tokenizer(patches, centres)[0], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_external_attention_against_loops():
    layer, x = models.ExternalAttention(12, 3, slots=5), 4 * torch.randn(2, 7, 12)
    for tokens, actual in zip(x, layer(x), strict=True):
        heads = []
        for query in layer.query(tokens).chunk(3, 1):
            a = torch.tensor([[(q @ key).exp() for key in layer.keys.weight] for q in query])
            a = a / a.sum(0)
            heads.append(torch.stack([layer.values(row / row.sum()) for row in a]))
        assert_close(actual, layer.proj(torch.cat(heads, 1)))


def test_drop_path_is_per_cloud_and_keeps_the_mean():
    branch = models.Block(4, torch.nn.Identity(), 0.2).drop_path(torch.ones(4000, 3, 4))
    assert branch.unique().tolist() == [0, 1.25] and (branch.std((1, 2)) == 0).all()
    assert branch.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "build_network, arguments",
    [
        (Autoencoder, ()),
        (lambda config: Classifier(config, 5), ()),
        (lambda config: Segmenter(config, 5, 4), (torch.arange(4),)),
        (lambda config: ScanSegmenter(config, 5), ()),
    ],
)
def test_forward_hooks_fire_on_every_layer(name, build_network, arguments):
    network, called = build_network(replace(SMALL, **MODELS[name])), set()
    layers = {module for module in network.modules() if not list(module.children())}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    network(POINTS, *arguments)
    assert called == layers


@pytest.mark.parametrize("name", MODELS)
def test_dynamic_quantisation_changes_tokens_only_slightly(name, caplog):
    quantization = pytest.importorskip("torch.ao.quantization")
    if not hasattr(quantization, "quantize_dynamic"):
        pytest.skip("this version of torch has no quantize_dynamic")
    backbone = Backbone(replace(SMALL, **MODELS[name])).eval()
    with warnings.catch_warnings(action="ignore"):  # deprecation notices
        quantised = quantization.quantize_dynamic(backbone, {nn.Linear})
    with use_fused_forward(quantised):
        assert torch.cosine_similarity(quantised(POINTS), backbone(POINTS), 2).min() > 0.95
    assert "quantised" in caplog.text


@pytest.mark.parametrize("name", MODELS)
def test_backbone_exports_with_a_dynamic_batch(name):
    backbone = Backbone(replace(MINIMAL, **MODELS[name])).eval()
    dynamic_shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(backbone, (POINTS[:2],), dynamic_shapes=dynamic_shapes).module()
    for batch_size in (1, 3, 40):
        points = pcpn.solids(torch.arange(batch_size), points=256)
        assert_close(exported(points), backbone(points))


@pytest.mark.parametrize(
    "build_network",
    [
        lambda: Classifier(MINIMAL, 5),
        lambda: Backbone(replace(MINIMAL, **MODELS["pointgame"])),
        lambda: Segmenter(replace(MINIMAL, depth=3), 5),
        lambda: ScanSegmenter(replace(MINIMAL, depth=3), 5),
    ],
    ids=["classifier", "pointgame", "segmenter", "scan_segmenter"],
)
@torch.no_grad()
def test_onnx_export_with_a_dynamic_batch(build_network, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    network, path = build_network().eval(), str(tmp_path / "network.onnx")
    torch.onnx.export(network, (POINTS[:2],), path, dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(path)
    for points in (POINTS[:1], POINTS[1:]):
        [actual] = session.run(None, {"points": points.numpy()})
        assert_close(torch.from_numpy(actual), network(points), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"width": 100}, "width=100 is not divisible by heads=6"),
        ({"heads": 0}, "heads=0"),
        ({"patches": -1}, "patches=-1"),
        ({"depth": 2.5}, "depth=2.5"),
        ({"drop_path": 1.0}, "drop_path=1.0"),
    ],
)
def test_config_rejects_invalid_values(overrides, message):
    with pytest.raises(ValueError, match=message):
        Config(**overrides)


@pytest.mark.parametrize("count", [1, 4, 15])
def test_autoencoder_uses_the_given_mask(count):
    autoencoder, mask = Autoencoder(SMALL), torch.rand(4, 16).argsort(1) < count
    prediction, target, centres = autoencoder(POINTS, mask=mask)
    masked = autoencoder.backbone.sample_centres(POINTS)[mask].view(4, count, 3)
    assert prediction.shape == (4, count, 32, 3) and torch.equal(centres[:, -count:], masked)
    assert torch.equal(target, group(POINTS, masked, 32))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"mask": torch.zeros(4, 16).bool()}, "masks 0 of 16"),
        ({"mask": torch.ones(4, 16).bool()}, "masks 16 of 16"),
        ({"mask": torch.ones(4, 16).tril().bool()}, "expected equal counts"),
        ({"mask": torch.ones(4, 9).bool()}, r"expected \(4, 16\)"),
        ({"mask_ratio": 0.01}, "mask_ratio=0.01 masks 0 of 16"),
    ],
)
def test_autoencoder_rejects_invalid_masks(arguments, message):
    with pytest.raises(ValueError, match=message):
        Autoencoder(SMALL)(POINTS, **arguments)


def test_segmenter_rejects_too_few_blocks_and_a_missing_category():
    with pytest.raises(ValueError, match="depth=2"):
        Segmenter(replace(SMALL, depth=2), 5)
    with pytest.raises(ValueError, match="category is required"):
        Segmenter(SMALL, 5, 4)(POINTS)


@pytest.mark.parametrize("segmenter_type", [Segmenter, ScanSegmenter])
def test_logits_at_queries_equal_those_at_the_same_points(segmenter_type):
    segmenter = segmenter_type(SMALL, 5).eval()
    assert_close(segmenter(POINTS, queries=POINTS[:, :9]), segmenter(POINTS)[:, :9])


def test_scan_segmenter_features_affect_only_their_own_query():
    segmenter, features = ScanSegmenter(SMALL, 5, feature_count=2).eval(), torch.zeros(4, 256, 2)
    before = segmenter(POINTS, features=features)
    features[1, 7] = 5
    is_changed = (segmenter(POINTS, features=features) - before).abs().amax(2) > 1e-6
    assert is_changed.nonzero().tolist() == [[1, 7]]
    for invalid in (None, features[..., :1]):
        with pytest.raises(ValueError, match=r"expected shape \(4, 256, 2\)"):
            segmenter(POINTS, features=invalid)


def test_geometry_features_ignore_padding():
    points = POINTS[:, :50]
    padded = compute_geometry_features(points, points.repeat(1, 3, 1))
    assert_close(padded, compute_geometry_features(points, points))


@pytest.mark.parametrize("shape", [(256, 3), (2, 3, 256), (2, 256, 6), (2, 20, 3)])
def test_backbone_rejects_an_invalid_shape(shape):
    with pytest.raises(ValueError, match=r"expected clouds of shape \(B, N, 3\)"):
        models.Backbone(SMALL)(torch.zeros(shape))


@pytest.mark.parametrize("name", MODELS)
def test_overfits_one_batch(name):
    model, mask = Autoencoder(replace(SMALL, **MODELS[name])), random_mask(POINTS[:2, :16], 0.6)
    optimizer, history = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), []
    for _ in range(200):
        prediction, target, *_ = model(POINTS[:2], mask=mask)
        loss = chamfer(prediction, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    assert all(p.grad is not None for p in model.parameters())
    assert (
        history[-1] < chamfer(target.roll(1, 1), target) / 4
    )  # below the loss of mismatched patches
