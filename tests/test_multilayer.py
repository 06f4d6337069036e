"""The classifier on features from several depths."""

from dataclasses import replace

import pytest
import torch
from conftest import write_npz_dataset
from torch.testing import assert_close

import pcpn
from models import SIZES
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.multilayer import MultilayerClassifier


@pytest.mark.parametrize(
    "depth, block_numbers", [(1, [1]), (2, [1, 2]), (4, [1, 2, 3, 4]), (12, [3, 6, 9, 12])]
)
def test_features_pool_the_tokenizer_and_each_quarter_of_the_encoder(depth, block_numbers):
    model = MultilayerClassifier(replace(SIZES["tiny"], width=12, depth=depth, patches=8), 5).eval()
    backbone, outputs = model.backbone, []
    for layer in backbone.tokenizer, *backbone.encoder.blocks:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
    features = model.extract_features(pcpn.solids(torch.arange(3), points=64))
    layers = [outputs[0], *(backbone.encoder.norm(outputs[number]) for number in block_numbers)]
    expected = [x.max(1).values for x in layers] + [x.mean(1) for x in layers]
    assert_close(features, torch.cat(expected, 1))
    assert model.head(features).shape == (3, 5)


def test_the_classifier_learns_from_the_shipped_weights_and_reloads(cli):
    data = "--data", write_npz_dataset("set", train=96, test=48)
    scores = cli.train("classify", *data, "--init", "tiny", "--steps", 40, "--out", "run")
    assert load_checkpoint("run").head == "multilayer"
    assert scores["accuracy"] > 65  # chance is 33
    assert cli.eval("score", "run", *data)["accuracy"] == scores["accuracy"]
