import math
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import pcpn

ROW_HEIGHT, KEY = math.sqrt(3) / 2, torch.tensor(7)


def test_noise_is_zero_at_vertices():
    i, j = torch.cartesian_prod(torch.arange(-5.0, 6), torch.arange(-5.0, 6)).double().T
    assert pcpn.simplex(i + j / 2, j * ROW_HEIGHT, KEY).abs().max() < 1e-9


@pytest.mark.parametrize("angle", [0, math.pi / 3, 2 * math.pi / 3])
def test_noise_is_continuous_across_edges(angle):
    t = torch.linspace(-8, 8, 2000, dtype=torch.float64)
    x, y, dx, dy = (
        t * math.cos(angle),
        t * math.sin(angle),
        -1e-7 * math.sin(angle),
        1e-7 * math.cos(angle),
    )
    left, right = pcpn.simplex(x + dx, y + dy, KEY), pcpn.simplex(x - dx, y - dy, KEY)
    assert (left - right).abs().max() < 1e-5 < 0.5 < left.abs().max()


@given(st.floats(-9, 9), st.floats(-9, 9))
def test_three_vertices_give_the_sum_over_the_whole_grid(x, y):
    i, j = torch.cartesian_prod(torch.arange(-20, 21), torch.arange(-20, 21)).T
    angle = pcpn.hash_int32(pcpn.hash_int32(KEY + i) + j).double() / 2**32 * math.tau
    dx, dy = x - i.double() - j / 2, y - j.double() * ROW_HEIGHT
    total = (
        ((1 - 2 * dx**2 - 2 * dy**2) / 2).clamp_min(0) ** 4 * (dx * angle.cos() + dy * angle.sin())
    ).sum()
    assert pcpn.simplex(*torch.tensor([x, y]).double(), KEY) == pytest.approx(
        pcpn.GAIN * total.item(), abs=1e-4
    )


def test_gain_frequency_amplitude_and_octaves():
    x, y = 40 * torch.rand(2, 200_000)
    assert 0.99 < pcpn.simplex(x, y, KEY).abs().max() < 1.01
    assert torch.allclose(
        pcpn.fractal_noise(x, y, KEY, 2, 3), 3 * pcpn.fractal_noise(2 * x, 2 * y, KEY)
    )
    assert (
        0.49
        < (pcpn.fractal_noise(x, y, KEY, octaves=2) - pcpn.fractal_noise(x, y, KEY)).abs().max()
        < 0.51
    )


@pytest.mark.parametrize(
    "generate", [pcpn.sheets, pcpn.solids, pcpn.jointed, pcpn.mixed, lambda *a: pcpn.stacks(*a)[0]]
)
def test_a_cloud_depends_on_its_id_and_seed_alone(generate):
    batch = generate(torch.arange(64), 3)
    assert torch.allclose(batch[[40, 5]], generate(torch.tensor([40, 5]), 3), atol=1e-5)
    assert torch.pdist(torch.cat([batch, generate(torch.arange(64), 4)]).flatten(1)).min() > 1
    assert (
        torch.allclose(batch.norm(dim=2).amax(1), torch.ones(64))
        and batch.mean(1).abs().max() < 1e-5
    )


def test_primitives_lie_on_their_surfaces_and_are_sampled_by_area():
    half_extent = torch.tensor([[[1.0, 1, 1], [2, 2, 2], [1, 1, 1]]])
    points, primitive_index = pcpn.sample_primitive_surfaces(
        pcpn.HashRNG(KEY[None], 0), half_extent, torch.arange(3)[None], torch.ones(1, 3, 6), 6000
    )
    box, cylinder, sphere = (points[primitive_index == i] for i in range(3))
    assert (box.abs().amax(1) == 1).all() and (sphere.norm(dim=1) - 1).abs().max() < 1e-5
    assert (cylinder[:, ::2].norm(dim=1).maximum(cylinder[:, 1].abs()) - 1).abs().max() < 1e-5
    assert len(cylinder) / len(box) == pytest.approx(4, rel=0.1)


def test_limbs_against_a_capsule_with_known_geometry():
    def make_field(*values):
        return torch.tensor([[values]])

    capsule = pcpn.Limbs(
        make_field(1.0, 0, 0),
        make_field(0.0, 1, 0),
        make_field(2.0),
        make_field(0.5),
        make_field(0.5),
    )
    [surface] = pcpn.sample_limb_surfaces(
        pcpn.HashRNG(KEY[None], 0), capsule, make_field(True), 6000
    )
    on_axis = torch.tensor([1, 0, 0]) + surface.clamp(0, 2) * torch.tensor([0, 1, 0])
    assert torch.allclose((surface - on_axis).norm(dim=1), torch.tensor(0.5), atol=1e-4)
    assert (surface[:, 1] < 0).float().mean() == pytest.approx(
        1 / 6, abs=0.02
    )  # the area fraction of make_field cap
    assert not pcpn.is_inside_limbs(capsule, surface[None]).any()
    probes = torch.tensor([[[1, 1, 0.4], [1, 2.4, 0], [1, 1, 0.6], [1, 2.4, 0.4], [1, -0.6, 0]]])
    assert pcpn.is_inside_limbs(capsule, probes).flatten().tolist() == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_every_limb_starts_at_an_earlier_joint():
    limbs = pcpn.sample_limbs(pcpn.HashRNG(torch.arange(50), 0), 12)
    joints = torch.cat([torch.zeros(50, 1, 3), limbs.base + limbs.length * limbs.axis], 1)
    starts_at = (limbs.base[:, :, None] - joints[:, None]).norm(dim=3) < 1e-6
    assert starts_at.tril().any(2).all()


def test_select_cyclic_wraps_around():
    mask = torch.tensor([[False, True, False, True], [True, True, True, True]])
    assert pcpn.select_cyclic(mask, 3).tolist() == [[1, 3, 1], [0, 1, 2]]


def test_mixed_is_the_same_with_static_shapes(monkeypatch):
    ids = torch.arange(-4, 5)
    expected = pcpn.mixed(ids, points=64)
    assert torch.allclose(expected[::4], pcpn.jointed(ids[::4], points=64), atol=1e-5)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.allclose(pcpn.mixed(ids, points=64), expected, atol=1e-5)


def test_sample_categorical_inverts_the_cumulative_weights():
    weights, u = torch.tensor([[1.0, 0, 3]]), torch.tensor([[0, 0.24, 0.25, 0.99]])
    assert pcpn.sample_categorical(weights, u).tolist() == [[0, 0, 2, 2]]


def test_rotate_2d_is_anticlockwise():
    rotated = pcpn.rotate_2d(*torch.tensor([1, 2, math.pi / 2]))
    assert torch.allclose(torch.stack(rotated), torch.tensor([-2.0, 1]))


@pytest.mark.parametrize(
    "modules, expression",
    [
        ("pcpn", "pcpn.solids(torch.arange(2))"),
        ("patches", "patches.group(torch.rand(1, 8192, 3), torch.rand(1, 512, 3), 32)"),
        ("losses patches", "losses.chamfer(x, x)"),
        ("models patches", "models.Autoencoder(models.SIZES['tiny'])(x)[0]"),
    ],
)
def test_method_files_work_in_an_empty_directory_without_scipy(modules, expression, tmp_path):
    for name in modules.split():
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    code = f"""import sys
sys.modules["scipy"] = sys.modules["pcpn_mae"] = None
import torch, {modules.split()[0]}
x = torch.rand(2, 99, 3)
assert {expression}.isfinite().all()"""
    subprocess.run([sys.executable, "-E", "-c", code], check=True, cwd=tmp_path)
