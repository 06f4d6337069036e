import math
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import patches
from losses import chamfer, point_cross_entropy


def test_chamfer_worked_example():
    a, b = torch.tensor([[0.0, 0, 0], [2, 0, 0]]), torch.tensor([[0.0, 1, 0]])
    assert chamfer(a, b) == (1 + 5) / 2 + 1


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 20), st.sampled_from([30, 2**20]))
def test_chamfer_and_its_gradient_against_loops(seed, n, m, pairs):
    torch.manual_seed(seed)
    a, b = (torch.randn(2, size, 3, requires_grad=True) for size in (n, m))

    def directed_chamfer(x, y):
        return sum(min((p - q).square().sum() for q in y) for p in x) / len(x)

    expected = (
        sum(directed_chamfer(x, y) + directed_chamfer(y, x) for x, y in zip(a, b, strict=True)) / 2
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "LARGE_CLOUD_PAIRS", pairs)
        actual = chamfer(a, b)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, (a, b))],
        [expected, *torch.autograd.grad(expected, (a, b))],
    )


def test_chamfer_at_zero_and_in_half_precision():
    a = torch.randn(1, 9, 3).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = chamfer(a, a.detach())
    loss.backward()
    assert loss.dtype == torch.float32 and loss == 0 and (a.grad == 0).all()


def test_chamfer_rejects_unpaired_batches():
    with pytest.raises(ValueError, match="cannot pair"):
        chamfer(torch.zeros(2, 5, 3), torch.zeros(3, 5, 3))


def test_point_cross_entropy_weights_classes_and_ignores_unlabelled_points():
    logits = torch.tensor([[[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]]]).log()
    labels, class_weights = torch.tensor([[0, 1, -1]]), torch.tensor([1.0, 3])
    expected = (math.log(2) + 3 * math.log(4)) / 4
    assert point_cross_entropy(logits, labels, class_weights, 0).item() == pytest.approx(expected)
    smoothed = expected - 0.75 * 0.1 * math.log(3)
    assert point_cross_entropy(logits, labels, class_weights, 0.2).item() == pytest.approx(smoothed)
    assert point_cross_entropy(logits, torch.full((1, 3), -1), class_weights, 0) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_chamfer_memory_is_not_quadratic():
    """All 30,000² distances would take 3.6 GB."""
    code = """import re, scipy.spatial, torch, losses
get_peak_memory = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = get_peak_memory()
losses.chamfer(*torch.rand(2, 30_000, 3, requires_grad=True)).backward()
print(get_peak_memory() - before)"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 300_000  # kB
