"""Geometry: from a cloud to masked patches (PCPN §3.2) and their descriptors (PointGame §III-A).

Shapes: B clouds, N points, Q queries, G patches, K points a patch. Requires torch and numpy, and
SciPy for kNN on a CPU in clouds far above the papers' sizes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SPFH_BINS = 11  # for each of the three angles
LARGE_CLOUD_PAIRS = 2**22  # Q * N; the papers' largest search is 512 centres in 8,192 points
CPU_CHUNK_PAIRS, GPU_CHUNK_PAIRS = 2**20, 2**27  # distances that kNN holds at a time
FPS_CHUNK_POINTS = 2**17  # per CPU thread, so that the working set stays in cache

# Patches


def gather_points(values: Tensor, index: Tensor) -> Tensor:
    """Index each cloud's rows: `values` (B, N, ...) at `index` (B, *S) -> (B, *S, ...)."""
    B, N = values.shape[:2]
    rows = index.flatten(1) + N * torch.arange(B, device=index.device)[:, None]
    gathered = values.flatten(0, 1).index_select(0, rows.flatten())
    return gathered.view(*index.shape, *values.shape[2:])


def fps(points: Tensor, count: int) -> Tensor:
    """Farthest point sampling from index 0: (B, N, 3) -> (B, count) distinct indices."""
    B, N, _ = points.shape
    if not 0 < count <= N:
        raise ValueError(f"cannot sample {count} of {N} points; expected a count of 1 to {N}")
    if points.is_cpu and not _is_tracing():
        chunk_size = torch.get_num_threads() * max(1, FPS_CHUNK_POINTS // N)
        if chunk_size < B:
            return torch.cat([fps(chunk, count) for chunk in points.split(chunk_size)])
    xyz = points.detach().float().permute(2, 0, 1).contiguous()  # (3, B, N): long rows vectorise
    min_distance = torch.full_like(xyz[0], math.inf)  # squared, to the points selected so far
    index = torch.zeros(B, count, dtype=torch.long, device=points.device)
    latest = torch.zeros_like(index[:, :1])
    for i in range(1, count):
        offset = xyz - xyz.gather(2, latest.expand(3, B, 1))
        dx2, dy2, dz2 = offset.square_()
        min_distance.clamp_max_(dx2.add_(dy2).add_(dz2))
        min_distance.scatter_(1, latest, -1.0)  # never selected again, even among duplicates
        latest = _argmax(min_distance)
        index[:, i : i + 1] = latest
    return index


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """Find exact nearest neighbours, nearest first: (B, Q, 3), (B, N, 3) -> (B, Q, k) indices."""
    Q, N = queries.shape[1], points.shape[1]
    if not 0 < k <= N:
        raise ValueError(f"cannot find {k} neighbours among {N} points; expected a k of 1 to {N}")
    queries, points = queries.detach(), points.detach()
    if _is_tracing():
        return _knn_brute_force(queries, points, k, use_matmul=False)
    is_large = Q * N > LARGE_CLOUD_PAIRS
    if is_large and points.is_cpu:
        return torch.stack([_knn_kd_tree(q, p, k) for q, p in zip(queries, points, strict=True)])

    use_matmul = not is_large and _has_float32_matmul(points.device)
    max_pairs = CPU_CHUNK_PAIRS * torch.get_num_threads() if points.is_cpu else GPU_CHUNK_PAIRS
    cloud_count, query_count = max(1, max_pairs // max(1, Q * N)), max(1, max_pairs // N)
    index = torch.empty(len(queries), Q, k, dtype=torch.long, device=points.device)
    for b in range(0, len(queries), cloud_count):
        for q in range(0, Q, query_count):
            chunk = slice(b, b + cloud_count), slice(q, q + query_count)
            index[chunk] = _knn_brute_force(queries[chunk], points[chunk[0]], k, use_matmul)
    return index


def group(points: Tensor, centres: Tensor, k: int) -> Tensor:
    """Gather the k points nearest each centre, relative to it and nearest first: (B, G, k, 3)."""
    index = knn(centres, points, k)
    # Rounding in kNN can rank a near-duplicate before the centre, which `spfh` needs at index 0.
    dx, dy, dz = (gather_points(points, index) - centres[:, :, None]).detach().unbind(3)
    nearest = _argmax(-(dx * dx + dy * dy + dz * dz))
    first = index.gather(2, nearest)
    index = torch.cat([first, index.scatter(2, nearest, index[..., :1])[..., 1:]], 2)
    return gather_points(points, index) - centres[:, :, None]


def random_mask(centres: Tensor, ratio: float) -> Tensor:
    """Mask floor(ratio * G) patches, independently for each cloud: (B, G, 3) -> (B, G) bool."""
    B, G, _ = centres.shape
    return torch.rand(B, G, device=centres.device).argsort(1) < int(ratio * G)


def sort_visible_first(centres: Tensor, mask: Tensor) -> Tensor:
    """Move the `centres` (B, G, 3) at which `mask` (B, G) is true to the end, keeping order."""
    G = mask.shape[1]
    return gather_points(
        centres, (G * mask.bool().long() + torch.arange(G, device=mask.device)).argsort(1)
    )


# Interpolation from patches to points


def find_three_nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices (B, N, 3) of each point's three nearest centres, and their weights.

    The weights (B, N, 3) are proportional to inverse squared distance, and sum to one.
    """
    index = knn(points, centres, 3)
    offset = gather_points(centres, index) - points[:, :, None]
    # The clamp is for ONNX, whose optimiser removes the addition of so small a constant.
    weight = 1 / (offset.square().sum(3) + 1e-8).clamp_min(1e-8)
    return index, weight / weight.sum(2, keepdim=True)


def interpolate_features(points: Tensor, centres: Tensor, features: Tensor) -> Tensor:
    """Interpolate the `features` (B, G, D) of the `centres` at the `points`: (B, N, D)."""
    index, weight = find_three_nearest(points, centres)
    return (gather_points(features, index) * weight[..., None]).sum(2)


# PointGame's descriptor


def normals(points: Tensor, k: int = 12, inside: Tensor | None = None) -> Tensor:
    """Estimate unit normals by PCA of each point's k neighbours: (B, N, 3) -> (B, N, 3).

    Each normal is oriented away from `inside` (B, 1, 3), by default the cloud's centroid.
    """
    points = points.detach()
    neighbours = gather_points(points, knn(points, points, k))
    normal = compute_local_pca(neighbours).normal.permute(1, 2, 0)
    if inside is None:
        inside = points.mean(1, keepdim=True)
    faces_inward = (normal * (points - inside)).sum(2, keepdim=True) < 0
    return torch.where(faces_inward, -normal, normal)


def spfh(patches: Tensor, normal: Tensor) -> Tensor:
    """PointGame Eq. 1: histograms of α, φ and θ between a patch's first point q and its others.

    (..., K, 3) points and normals -> (..., 3 * SPFH_BINS). Each histogram sums to one, or to zero
    if no pair defines a Darboux frame. The paper prints n_q in α and θ, which would make α always
    0 and u · n_q always 1. Both use n_i here.
    """
    direction = F.normalize(patches - patches[..., :1, :], dim=-1).detach()  # along p_i - p_q
    u = normal[..., :1, :].expand_as(direction)
    v = torch.linalg.cross(direction, u)
    has_frame = v.norm(dim=-1, keepdim=True) > 1e-4  # not q itself, a duplicate, or along u
    v = F.normalize(v, dim=-1)
    w = torch.linalg.cross(u, v)

    alpha = (v * normal).sum(-1)
    phi = (u * direction).sum(-1)
    theta = torch.atan2((w * normal).sum(-1), (u * normal).sum(-1))

    angles = torch.stack([alpha, phi, theta / math.pi], -2)  # (..., 3, K), each in [-1, 1]
    bins = ((angles + 1) * SPFH_BINS / 2).long().clamp(0, SPFH_BINS - 1)
    weight = has_frame.mT / has_frame.sum(-2, keepdim=True).clamp_min(1)
    histograms = weight.new_zeros(*bins.shape[:-1], SPFH_BINS)
    return histograms.scatter_add(-1, bins, weight.expand_as(bins)).flatten(-2)


# Numerical routines for fps, knn and normals, which a first reading can skip


def _is_tracing() -> bool:
    """A compiled or exported graph cannot call NumPy, or loop over a dynamic batch size."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _has_float32_matmul(device: torch.device) -> bool:
    """Return False if the user lets float32 products round their inputs to TF32 or bfloat16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _argmax(x: Tensor) -> Tensor:
    """Compute `x.argmax(-1, keepdim=True)`. On a CPU, NumPy's is several times as fast."""
    if x.is_cpu and x.dtype == torch.float32 and not _is_tracing():
        return torch.from_numpy(x.numpy().argmax(-1, keepdims=True))
    return x.argmax(-1, keepdim=True)


def _topk(x: Tensor, k: int) -> Tensor:
    """Compute `x.topk(k).indices`, searching only the k groups with the largest maxima.

    This is exact: a group that holds one of the k largest values has a maximum at least as large.
    """
    N = x.shape[-1]
    group_size = 8 if 32 * k <= N else 4  # near √(N / k), which balances the two searches
    if not x.is_cpu or 16 * k > N:
        return x.topk(k).indices
    if N % group_size:
        x = F.pad(x, (0, -N % group_size), value=-math.inf)
    groups = x.unflatten(-1, (group_size, -1))  # each column is a group
    top_groups = groups.amax(-2).topk(k, sorted=False).indices
    row_starts = groups.shape[-1] * torch.arange(group_size)[:, None]
    candidates = (top_groups[..., None, :] + row_starts).flatten(-2)
    return candidates.gather(-1, x.gather(-1, candidates).topk(k).indices)


def _knn_brute_force(queries: Tensor, points: Tensor, k: int, use_matmul: bool) -> Tensor:
    """Rank all pairs: (B, Q, 3), (B, N, 3) -> (B, Q, k)."""
    origin = queries[:, :1].mT  # float32 loses precision far from the origin
    q, p = (queries.mT - origin).float(), (points.mT - origin).float()  # (B, 3, Q), (B, 3, N)
    if use_matmul:
        # -|q - p|² = 2 q·p - |p|² - |q|², and |q|² does not change the ranking.
        with torch.autocast(points.device.type, enabled=False):
            score = torch.baddbmm(-(p * p).sum(1, keepdim=True), q.mT, p, alpha=2)
    else:
        # Element-wise differences are unaffected by TF32, and do not cancel in a wide scene.
        q, p = q[..., None], p.contiguous()[:, :, None]
        score = q.new_zeros(())
        for axis in range(3):
            offset = q[:, axis] - p[:, axis]
            score = torch.addcmul(score, offset, offset, value=-1)
    return _argmax(score) if k == 1 else _topk(score, k)


def _knn_kd_tree(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """Search one cloud on a CPU: (Q, 3), (N, 3) -> (Q, k)."""
    from scipy.spatial import KDTree

    # These options are several times as fast as the defaults for queries far from the cloud.
    tree = KDTree(points.double().numpy(), leafsize=48, compact_nodes=False, balanced_tree=False)
    # Querying in the order of a coarse grid keeps the tree's nodes in cache.
    offset = queries - queries.amin(0)
    x, y, z = (offset / offset.max().clamp_min(1e-30) * 31).short().unbind(1)
    order = torch.from_numpy((1024 * x + 32 * y + z).numpy().argsort(kind="stable"))
    _, nearest = tree.query(queries[order].double().numpy(), k, workers=torch.get_num_threads())
    index = torch.empty(len(queries), k, dtype=torch.long)
    index[order] = torch.from_numpy(nearest).view(-1, k)
    return index


class LocalPCA(NamedTuple):
    """Coordinate dimensions come first, because long rows vectorise."""

    mean: Tensor  # (3, B, Q)
    covariance: Tensor  # (3, 3, B, Q)
    variances: Tensor  # (3, B, Q) eigenvalues of the covariance
    normal: Tensor  # (3, B, Q) eigenvector of the smallest eigenvalue


def compute_local_pca(neighbours: Tensor) -> LocalPCA:
    """Compute the principal components of each neighbourhood in (B, Q, k, 3)."""
    neighbours = neighbours.float().permute(3, 2, 0, 1).contiguous()  # (3, k, B, Q)
    mean = neighbours.mean(1)
    centred = neighbours - mean[:, None]
    covariance = torch.stack([(centred * coordinate).mean(1) for coordinate in centred])
    return LocalPCA(mean, covariance, *eigh_3x3(covariance))


def eigh_3x3(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Decompose symmetric matrices (3, 3, B, Q) in closed form (Smith 1961).

    Returns the eigenvalues (3, B, Q), ordered largest, smallest, middle, and the smallest one's
    unit eigenvector (3, B, Q).
    """
    # Shifted and scaled, the eigenvalues are 2 cos(acos(det / 2) / 3 + 2πj / 3).
    eye = torch.eye(3, device=covariance.device)[:, :, None, None]
    magnitude = covariance.abs().amax((0, 1)).clamp_min(1e-30)
    A = covariance / magnitude
    shift = (A[0, 0] + A[1, 1] + A[2, 2]) / 3
    A = A - eye * shift
    scale = (A.square().sum((0, 1)) / 6).sqrt().clamp_min(1e-12)
    A = A / scale
    determinant = (A[0] * torch.cross(A[1], A[2], dim=0)).sum(0)
    angle = (determinant / 2).clamp(-1, 1).acos() / 3
    roots = torch.stack([2 * torch.cos(angle + 2 * math.pi * j / 3) for j in range(3)])

    # The eigenvector is perpendicular to every row: take the longest cross product of two rows.
    A = A - eye * roots[1]
    crosses = torch.cross(A, A.roll(1, 0), dim=1)
    squared_norm, longest = crosses.square().sum(1, keepdim=True).max(0, keepdim=True)
    normal = crosses.gather(0, longest.expand_as(A[:1]))[0] / squared_norm[0].sqrt()
    normal = torch.where(squared_norm[0] > 1e-20, normal, eye[1])  # undefined for a line or point
    return magnitude * (shift + scale * roots), normal
