import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import patches
import pcpn
from patches import (
    SPFH_BINS,
    fps,
    gather_points,
    group,
    interpolate_features,
    knn,
    normals,
    random_mask,
    spfh,
)

seeds = st.integers(0, 10**6)


def make_cloud(seed, *size):
    return torch.randn(*size, 3, generator=torch.Generator().manual_seed(seed))


def compute_distances(a, b):
    return (a.double()[..., None, :] - b.double()[..., None, :, :]).norm(dim=-1)


@given(seeds, st.integers(1, 40))
def test_fps_against_a_loop(seed, n):
    points = make_cloud(seed, 2, n)
    for coordinates, indices in zip(points.tolist(), fps(points, n).tolist(), strict=True):
        expected = [0]
        while len(expected) < n:
            expected.append(
                int(
                    np.argmax(
                        [min(math.dist(p, coordinates[c]) for c in expected) for p in coordinates]
                    )
                )
            )
        assert indices == expected


def test_fps_indices_are_distinct_among_duplicates():
    indices = fps(make_cloud(0, 1, 5).repeat(1, 8, 1), 40)[0].tolist()
    assert sorted(indices) == list(range(40)) and sorted(indices[:5]) == list(range(5))


def test_fps_is_independent_of_the_chunk_size(monkeypatch):
    points = make_cloud(0, 70, 50)
    expected = fps(points, 20)
    monkeypatch.setattr(patches, "FPS_CHUNK_POINTS", 1)
    assert torch.equal(fps(points, 20), expected)


@pytest.mark.parametrize("limit", [None, "LARGE_CLOUD_PAIRS", "CPU_CHUNK_PAIRS"])
@given(seeds, st.integers(1, 12), st.sampled_from([0, 1000]))
def test_knn_against_all_distances(limit, seed, k, offset):
    queries, points = make_cloud(seed, 2, 30) + offset, make_cloud(seed + 1, 2, 90) + offset
    with pytest.MonkeyPatch.context() as patch:
        if limit:
            patch.setattr(patches, limit, 200)
        index = knn(queries, points, k)
    all_distances = compute_distances(queries, points)
    assert torch.allclose(
        all_distances.gather(2, index), all_distances.sort(2).values[..., :k], atol=1e-4
    )


@given(seeds, st.integers(2, 6), st.integers(6, 300), st.sampled_from([3, 10**6]))
def test_topk_by_groups_finds_the_largest_among_ties_too(seed, k, N, values):
    x = torch.randint(values, (2, 5, N), generator=torch.Generator().manual_seed(seed)).float()
    index = patches._topk(x, k)
    assert torch.equal(x.gather(2, index), x.sort(descending=True).values[..., :k])
    assert (index.sort().values.diff() > 0).all()


@pytest.mark.parametrize("k", [1, 8])
@pytest.mark.parametrize("case", ["surface", "disjoint", "grid", "coincident", "outlier"])
def test_knn_in_large_clouds_against_all_distances(case, k):
    queries, points = pcpn.solids(torch.arange(2), points=2100)
    if case == "disjoint":
        queries = queries + 5
    if case == "grid":
        queries, points = (queries * 8).round(), (points * 8).round()
    if case == "coincident":
        queries = queries * 0
    if case == "outlier":
        queries[0], points[0] = 1e4, -1e4
    assert len(queries) * len(points) > patches.LARGE_CLOUD_PAIRS
    [index] = knn(queries[None], points[None], k)
    all_distances = compute_distances(queries[::10], points)
    expected = all_distances.topk(k, largest=False).values
    assert torch.allclose(all_distances.gather(1, index[::10]), expected)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_knn_is_exact_with_reduced_matmul_precision(monkeypatch, precision):
    """Simulates the hardware by rounding the operands of the product to bfloat16."""
    points, baddbmm = pcpn.solids(torch.arange(2)), torch.baddbmm
    all_distances = compute_distances(points[:, :64], points)
    expected = all_distances.topk(32, largest=False).values

    def is_exact():
        index = knn(points[:, :64], points, 32)
        return torch.allclose(all_distances.gather(2, index), expected, atol=1e-6)

    def rounded_baddbmm(bias, a, b, alpha):
        return baddbmm(bias, a.bfloat16().float(), b.bfloat16().float(), alpha=alpha)

    monkeypatch.setattr(torch, "baddbmm", rounded_baddbmm)
    assert not is_exact()  # the simulation has an effect
    torch.set_float32_matmul_precision(precision)
    try:
        assert is_exact()
        assert not patches._has_float32_matmul(torch.device("cuda"))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert patches._has_float32_matmul(torch.device("cuda"))


def test_a_patch_starts_at_its_centre_among_near_duplicates():
    centres = make_cloud(0, 2, 64)
    points = torch.cat([centres + 1e-5 * make_cloud(1, 2, 64), centres, make_cloud(2, 2, 200)], 1)
    grouped = group(points, centres, 8)
    assert (grouped[:, :, 0] == 0).all()
    expected = compute_distances(centres, points).topk(8, largest=False).values
    assert torch.allclose(grouped.norm(dim=3).double(), expected, atol=1e-4)


def test_knn_chunks_large_inputs_on_an_accelerator(monkeypatch):
    pair_counts, search = [], patches._knn_brute_force

    def record_search(queries, points, *args):
        pair_counts.append(queries.shape[:2].numel() * points.shape[1])
        return search(queries, points, *args)

    monkeypatch.setattr(patches, "_knn_brute_force", record_search)
    points = torch.empty(2, 30_000, 3, device="meta")
    assert knn(points, points, 4).shape == (2, 30_000, 4)
    assert sum(pair_counts) == 2 * 30_000**2 and max(pair_counts) <= patches.GPU_CHUNK_PAIRS


def test_geometry_ignores_mixed_precision():
    points = make_cloud(0, 2, 300)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = knn(points, points, 9), normals(points)
    assert torch.equal(mixed[0], knn(points, points, 9)) and torch.equal(mixed[1], normals(points))


def test_a_count_above_the_point_count_is_rejected():
    with pytest.raises(ValueError, match="6 of 5"):
        fps(make_cloud(0, 1, 5), 6)
    with pytest.raises(ValueError, match="6 neighbours among 5"):
        knn(make_cloud(0, 1, 5), make_cloud(0, 1, 5), 6)


def test_masks_are_exact_independent_and_uniform():
    mask = random_mask(torch.zeros(2000, 64, 3), 0.6)
    assert (mask.sum(1) == 38).all() and len(mask.unique(dim=0)) == 2000
    assert (mask.float().mean(0) - 38 / 64).abs().max() < 0.05


def test_interpolation_worked_example():
    centres = torch.tensor([[[1.0, 0, 0], [9, 9, 9], [0, 2, 0], [0, 0, 2]]])
    points = torch.cat([torch.zeros(1, 1, 3), centres[:, 2:3]], 1)
    [weight] = interpolate_features(points, centres, torch.eye(4)[None])
    assert torch.allclose(weight, torch.tensor([[4 / 6, 0, 1 / 6, 1 / 6], [0, 0, 1, 0]]), atol=1e-6)


@given(seeds, st.sampled_from([1e-4, 1, 1e4]))
def test_normals_against_an_eigensolver(seed, scale):
    points = make_cloud(seed, 1, 80) * torch.tensor([1, 1, 0.1]) * scale
    neighbours = gather_points(
        points, compute_distances(points, points).argsort(2)[..., :12]
    ).double()
    neighbours = neighbours - neighbours.mean(2, keepdim=True)
    actual = normals(points)
    assert (
        (actual * torch.linalg.eigh(neighbours.mT @ neighbours).eigenvectors[..., 0]).sum(2).abs()
        > 0.999
    ).all()
    assert ((actual * (points - points.mean(1))).sum(2) >= 0).all()


def test_normals_of_a_line_and_a_point_are_unit_vectors():
    line = torch.arange(20.0)[None, :, None] * torch.tensor([1.0, 2, 3])
    for points in (line, torch.ones(1, 20, 3)):
        assert torch.allclose(normals(points).norm(dim=2), torch.ones(1, 20))


def test_normals_against_ground_truth(shared):
    paths = sorted((shared / "data/modelnet40_normal_resampled").glob("*/*.txt"))
    rows = torch.stack([torch.from_numpy(np.loadtxt(path, "f", delimiter=",")) for path in paths])
    agreement = (normals(rows[..., :3]) * rows[..., 3:]).sum(2).abs()
    assert (agreement.median(1).values > math.cos(math.radians(15))).all()


@given(seeds)
def test_spfh_against_a_loop(seed):
    points, normal = make_cloud(seed, 20), torch.nn.functional.normalize(make_cloud(seed + 1, 20))
    points[5], points[6] = (
        points[0],
        points[0] + normal[0],
    )  # a duplicate, and coordinates along the normal
    angles, u = [], normal[0].numpy()
    for i in set(range(20)) - {0, 5, 6}:
        d, n = (points[i] - points[0]).numpy(), normal[i].numpy()
        v = np.cross(d, u) / np.linalg.norm(np.cross(d, u))
        angles.append([v @ n, u @ d / np.linalg.norm(d), math.atan2(np.cross(u, v) @ n, u @ n)])
    ranges = [(-1, 1), (-1, 1), (-math.pi, math.pi)]
    counts = [
        np.histogram(a, SPFH_BINS, bounds)[0]
        for a, bounds in zip(np.transpose(angles), ranges, strict=True)
    ]
    assert np.allclose(spfh(points, normal), np.concatenate(counts) / 17)


def test_spfh_is_unchanged_by_rigid_motion():
    points = make_cloud(0, 8, 32) * torch.tensor([1, 1, 0.3])
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, 1, -0.4], [-1, 0, 2], [0.4, -2, 0]]))
    before, after = (spfh(x, normals(x)) for x in (points, points @ rotation + 3))
    assert torch.allclose(before, after) and not torch.allclose(before[0], before[1])
