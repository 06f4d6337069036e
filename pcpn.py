"""Procedural point clouds: simplex noise height fields (PCPN §3.1), then our own generators.

Every random number is a hash of the seed and the cloud's id, so cloud i is the same in any batch
and no data set is stored. y is up. Shapes: B clouds, N points, P primitives. Requires only torch.

    sheets(torch.arange(8))  # (8, 1024, 3)
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Random numbers


def hash_int32(x: Tensor) -> Tensor:
    """Hash the low 32 bits of each element. The arithmetic is int64, which cannot overflow."""
    x = x & 0xFFFFFFFF
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


class HashRNG:
    """Counter-based generator of (B, *shape) samples. Row i depends only on ids[i] and seed."""

    def __init__(self, ids: Tensor, seed: int):
        self.key = hash_int32(hash_int32(ids) + seed)
        self.offset = 1

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        counter = self.offset + torch.arange(math.prod(shape), device=self.key.device)
        self.offset += len(counter)
        bits = (
            hash_int32(self.key[:, None] ^ hash_int32(counter)) >> 8
        )  # 24 bits are exact in float32
        return low + (high - low) / 2**24 * bits.view(-1, *shape)

    def log_uniform(self, *shape: int, bounds: tuple[float, float]) -> Tensor:
        low, high = bounds
        return self.uniform(*shape, low=math.log(low), high=math.log(high)).exp()

    def bernoulli(self, *shape: int, p: float) -> Tensor:
        return self.uniform(*shape) < p


# The paper's clouds

GAIN = 108.7  # Eq. 4 peaks at (4/9)⁴ / √18 = 1 / 108.7; with the gain it spans [-1, 1]


def simplex(x: Tensor, y: Tensor, key: Tensor) -> Tensor:
    """Eq. 1-4: noise in [-1, 1] on a grid of unit equilateral triangles. Arguments broadcast."""
    row_height = math.sqrt(3) / 2
    # Vertex (i, j) is at (i + j / 2, j * row_height).
    u, v = x - y / (2 * row_height), y / row_height
    i, j = u.floor(), v.floor()
    is_upper = (u - i + v - j > 1).to(x.dtype)  # which of the rhombus's two triangles
    i = torch.stack([i + is_upper, i + 1, i])  # its three vertices
    j = torch.stack([j + is_upper, j, j + 1])
    vertex_hash = hash_int32(hash_int32(key + i.long()) + j.long())
    angle = vertex_hash * (2 * math.pi / 2**32)  # Eq. 1: the direction of a unit gradient
    dx, dy = x - (i + j / 2), y - j * row_height  # Eq. 2 and 3 take the offset from the vertex
    falloff = (0.5 - dx * dx - dy * dy).clamp_min(0).square().square()  # Eq. 2
    contribution = falloff * (dx * angle.cos() + dy * angle.sin())  # Eq. 3
    return GAIN * contribution.sum(0)  # Eq. 4


def fractal_noise(
    x: Tensor,
    y: Tensor,
    key: Tensor,
    frequency: Tensor | float = 1.0,
    amplitude: Tensor | float = 1.0,
    octaves: int = 1,
) -> Tensor:
    """Sum octaves of simplex noise. Each doubles the frequency and halves the amplitude."""
    layers = []
    for octave in range(octaves):
        scale = 2**octave * frequency
        layers.append(simplex(scale * x, scale * y, hash_int32(key + octave)) / 2**octave)
    return amplitude * torch.stack(layers).sum(0)


def normalise_points(points: Tensor) -> Tensor:
    """Centre each cloud (..., N, 3) and scale it into the unit sphere."""
    points = points - points.mean(-2, keepdim=True)
    radius = points.norm(dim=-1, keepdim=True).amax(-2, keepdim=True)
    return points / radius.clamp_min(1e-30)


def sheets(
    ids: Tensor,
    seed: int = 0,
    points: int = 1024,
    frequency: tuple[float, float] = (0.5, 2.0),
    amplitude: tuple[float, float] = (0.15, 0.6),
    octaves: int = 2,
) -> Tensor:
    """Generate the paper's PCPN clouds, noise height fields over a square: (B,) -> (B, N, 3).

    The square has side 2. Each cloud samples `frequency` and `amplitude` log-uniformly.
    """
    rng = HashRNG(ids, seed)
    cloud_frequency = rng.log_uniform(1, bounds=frequency)
    cloud_amplitude = rng.log_uniform(1, bounds=amplitude)
    origin = rng.uniform(2, 1, high=16)  # the noise is always zero at (0, 0)
    plane = rng.uniform(2, points, low=-1)
    x, z = (plane + origin).unbind(1)
    height = fractal_noise(x, z, rng.key[:, None], cloud_frequency, cloud_amplitude, octaves)
    return normalise_points(torch.stack([plane[:, 0], height, plane[:, 1]], 2))


# Our solids, which are in neither paper. Primitive 0 is the body, and the others are its parts.
# A constant named *_PROB is a probability, and a pair is a (low, high) range.

PRIMITIVE_TYPES = ("box", "cylinder", "ellipsoid")
BOX, CYLINDER, ELLIPSOID = range(3)
X, Y, Z = range(3)

BOX_PROB, CYLINDER_PROB = 0.5, 0.35  # the rest are ellipsoids
HALF_EXTENT, THIN_HALF_EXTENT = (0.1, 1.0), (0.015, 0.08)
BODY_SIZE_PROB = 0.35  # a part shares the body's extent along an axis
THIN_PROB, THICK_BODY_PROB = 0.3, 0.5  # thin axes make plates and rods; a thick body has none
UPRIGHT_PROB, CIRCULAR_PROB = 0.6, 0.7
CENTRED_PROB, FLUSH_PROB = 0.35, 0.35  # alignment with the body per axis; otherwise uniform
MAX_OVERLAP = 0.2  # of an adjacent part with the body, relative to their centre distance
SYMMETRIC_PROB, MIRRORED_PROB = 0.6, 0.8  # a solid has a mirror plane; a part is mirrored in it
REPEATED_PROB, MAX_COPIES = 0.15, 6
ROW_AXIS_PROB, MAX_ROW_LENGTH = 0.4, 1.5  # per axis, for a row of copies
HOLLOW_PROB, OPEN_FACE_PROB = 0.35, 0.4
TAPERED_PROB = 0.3
RADIAL_NOISE_PROB, MAX_RADIAL_NOISE, RADIAL_NOISE_FREQUENCY = 0.5, 0.7, 0.6
TILTED_PROB, MAX_TILT = 0.15, 0.8  # radians
WARP_PROB, MAX_WARP, WARP_FREQUENCY = 0.2, 0.15, (0.4, 2.0)


def solids(ids: Tensor, seed: int = 0, points: int = 1024, P: int = 8) -> Tensor:
    """Generate unions of up to P deformed, repeated and mirrored primitives: (B,) -> (B, N, 3).

    No rule models a real object category.
    """
    rng = HashRNG(ids, seed)
    # Sample the parameters of the primitives.
    types = sample_types(rng, P)
    half_extent, axis = sample_extents(rng, types)
    centre = sample_positions(rng, half_extent)
    to_local_axes = (arange_axes(half_extent) + axis - Y) % 3  # the local y is the main axis
    to_world_axes = (arange_axes(half_extent) - axis + Y) % 3
    half_extent = half_extent.gather(2, to_local_axes)
    mirrored, copy_count = sample_repeats(rng, types)
    face_weights = sample_face_weights(rng, types)
    # Sample surface points, and transform them from local to world coordinates.
    weight = face_weights * 2 ** mirrored.sum(2, keepdim=True) * copy_count
    unit_points, primitive_index = sample_primitive_surfaces(
        rng, half_extent, types, weight, points
    )
    cloud = modulate_radius(rng, unit_points, primitive_index, types)
    cloud = cloud * gather_rows(half_extent, primitive_index)
    cloud = cloud.gather(2, gather_rows(to_world_axes, primitive_index))
    cloud = rotate_parts(rng, cloud, primitive_index, types) + gather_rows(centre, primitive_index)
    cloud = repeat_primitives(rng, cloud, primitive_index, copy_count)
    cloud = warp_points(rng, cloud)
    reflected = gather_rows(mirrored, primitive_index) & rng.bernoulli(points, 3, p=0.5)
    return normalise_points(torch.where(reflected, -cloud, cloud))


def sample_types(rng: HashRNG, P: int) -> Tensor:
    """Sample (B, P) indices into PRIMITIVE_TYPES."""
    u = rng.uniform(P)
    return (u > BOX_PROB).long() + (u > BOX_PROB + CYLINDER_PROB)


def sample_extents(rng: HashRNG, types: Tensor) -> tuple[Tensor, Tensor]:
    """Sample each primitive's half-extents (B, P, 3) and main axis (B, P, 1)."""
    P, is_body = types.shape[1], arange_primitives(types) == 0
    half_extent = rng.log_uniform(P, 3, bounds=HALF_EXTENT)
    body = half_extent[:, :1].sqrt()  # biased towards larger extents
    half_extent = torch.where(is_body | rng.bernoulli(P, 3, p=BODY_SIZE_PROB), body, half_extent)

    thin = rng.bernoulli(P, 3, p=THIN_PROB)
    is_thick_body = is_body & rng.bernoulli(1, 1, p=THICK_BODY_PROB)
    thin_extent = rng.log_uniform(P, 3, bounds=THIN_HALF_EXTENT)
    half_extent = torch.where(thin & ~is_thick_body, thin_extent, half_extent)

    upright = rng.bernoulli(P, 1, p=UPRIGHT_PROB)
    horizontal_axis = torch.where(rng.bernoulli(P, 1, p=0.5), Z, X)
    axis = torch.where(upright, Y, horizontal_axis)

    circular = (types[..., None] != BOX) & rng.bernoulli(P, 1, p=CIRCULAR_PROB)
    width, depth = (axis + 1) % 3, (axis + 2) % 3  # a circular section makes these two equal
    is_tied = circular & (arange_axes(half_extent) == width)
    return torch.where(is_tied, half_extent.gather(2, depth), half_extent), axis


def sample_positions(rng: HashRNG, half_extent: Tensor) -> Tensor:
    """Sample centres (B, P, 3) within the body's extent, or adjacent to it along one axis."""
    P, body = half_extent.shape[1], half_extent[:, :1]
    alignment = rng.uniform(P, 3)
    random_offset = rng.uniform(P, 3, low=-1)
    flush_offset = random_offset.sign()
    is_aligned = alignment < CENTRED_PROB + FLUSH_PROB
    relative_offset = torch.where(is_aligned, flush_offset, random_offset)
    relative_offset = torch.where(alignment < CENTRED_PROB, 0, relative_offset)
    inside = (body - half_extent).abs() * relative_offset
    outside = (body + half_extent) * flush_offset * rng.uniform(P, 1, low=1 - MAX_OVERLAP)

    side = rng.uniform(P, 1, high=5).long()  # 0, 1, 2 are x, y, z; 3 is y again; 4 is no axis
    is_adjacent = arange_axes(half_extent) == torch.where(side == 3, Y, side)
    is_part = arange_primitives(half_extent) > 0  # the body stays at the origin
    return torch.where(is_adjacent, outside, inside) * is_part


def sample_repeats(rng: HashRNG, types: Tensor) -> tuple[Tensor, Tensor]:
    """Sample each primitive's mirrored axes (B, P, 3) and its number of copies (B, P, 1)."""
    P = types.shape[1]
    symmetric = rng.bernoulli(1, 3, p=SYMMETRIC_PROB) & (arange_axes(types) != Y)
    mirrored = symmetric & rng.bernoulli(P, 3, p=MIRRORED_PROB) & (arange_primitives(types) > 0)
    extra_copy_count = rng.uniform(P, 1, low=1, high=MAX_COPIES).floor()
    return mirrored, 1 + extra_copy_count * rng.bernoulli(P, 1, p=REPEATED_PROB)


def sample_face_weights(rng: HashRNG, types: Tensor) -> Tensor:
    """Sample weights (B, P, 6): 1 for a closed face, 1e-6 if open, 0 on an inactive primitive."""
    P = types.shape[1]
    is_end = (arange_axes(types) == Y).repeat(2)
    may_open = (types[..., None] == BOX) | is_end  # never a curved side
    is_open = rng.bernoulli(P, 1, p=HOLLOW_PROB) & rng.bernoulli(P, 6, p=OPEN_FACE_PROB) & may_open
    is_active = arange_primitives(types) < rng.uniform(1, 1, high=P).clamp_min(0.5)
    return is_active * (1e-6 + ~is_open)  # 1e-6 keeps the total area positive


class SurfaceSample(NamedTuple):
    unit_points: Tensor  # (B, N, 3) on primitives with half-extents of 1
    primitive_index: Tensor  # (B, N)


def sample_primitive_surfaces(
    rng: HashRNG, half_extent: Tensor, types: Tensor, weight: Tensor, points: int
) -> SurfaceSample:
    """Sample points on P primitives, in proportion to face area times `weight` (B, P, 6).

    Points are sampled on a cube, and projected radially for a cylinder or an ellipsoid.
    """
    # The faces are ordered -x, -y, -z, +x, +y, +z.
    area = (half_extent.prod(2, keepdim=True) / half_extent).repeat(1, 1, 2)
    face = sample_categorical((area * weight).flatten(1), rng.uniform(points))
    primitive_index, side = face // 6, face[..., None] % 6
    is_normal_axis = side % 3 == arange_axes(half_extent)  # constant, -1 or 1, on the face
    cube = torch.where(is_normal_axis, side // 3 * 2 - 1, rng.uniform(points, 3, low=-1))

    types = gather_rows(types[..., None], primitive_index)
    is_round = (types == ELLIPSOID) | ((types == CYLINDER) & (arange_axes(half_extent) != Y))
    radial = cube * is_round
    radius = radial.norm(dim=2, keepdim=True).clamp_min(1e-9)
    radial_scale = radial.abs().amax(2, keepdim=True) / radius
    return SurfaceSample(cube + radial * (radial_scale - 1), primitive_index)


def modulate_radius(
    rng: HashRNG, unit_points: Tensor, primitive_index: Tensor, types: Tensor
) -> Tensor:
    """Scale points (B, N, 3) radially by a linear taper and, except on boxes, by noise."""
    P, y = types.shape[1], unit_points[..., Y : Y + 1]
    taper = rng.uniform(P, 1, low=-1) * rng.bernoulli(P, 1, p=TAPERED_PROB)
    noise_amplitude = rng.uniform(P, 1, high=MAX_RADIAL_NOISE)
    noise_amplitude *= rng.bernoulli(P, 1, p=RADIAL_NOISE_PROB)
    taper = gather_rows(taper, primitive_index)
    noise_amplitude = gather_rows(noise_amplitude * (types[..., None] != BOX), primitive_index)
    noise_row = 3.1 * primitive_index[..., None]  # decorrelates the primitives
    profile = simplex(RADIAL_NOISE_FREQUENCY * y, noise_row, rng.key[:, None, None])
    radius = (1 + taper * y) / (1 + taper.abs()) * (1 + noise_amplitude * profile)
    return unit_points * torch.where(arange_axes(unit_points) == Y, 1, radius)


def rotate_parts(rng: HashRNG, cloud: Tensor, primitive_index: Tensor, types: Tensor) -> Tensor:
    """Rotate a random subset of the parts about z, then about x: (B, N, 3) -> (B, N, 3)."""
    P = types.shape[1]
    angle = rng.uniform(P, 2, low=-MAX_TILT, high=MAX_TILT) * rng.bernoulli(P, 2, p=TILTED_PROB)
    is_part = arange_primitives(types) > 0
    angle_z, angle_x = gather_rows(angle * is_part, primitive_index).unbind(2)
    x, y, z = cloud.unbind(2)
    x, y = rotate_2d(x, y, angle_z)
    y, z = rotate_2d(y, z, angle_x)
    return torch.stack([x, y, z], 2)


def repeat_primitives(
    rng: HashRNG, cloud: Tensor, primitive_index: Tensor, copy_count: Tensor
) -> Tensor:
    """Distribute each primitive's points over `copy_count` evenly spaced copies: (B, N, 3)."""
    P, N = copy_count.shape[1], cloud.shape[1]
    row_offset = rng.uniform(P, 3, low=-MAX_ROW_LENGTH, high=MAX_ROW_LENGTH)
    row_offset *= rng.bernoulli(P, 3, p=ROW_AXIS_PROB)
    copy_index = (rng.uniform(N, 1) * gather_rows(copy_count, primitive_index)).floor()
    return cloud + gather_rows(row_offset / copy_count, primitive_index) * copy_index


def warp_points(rng: HashRNG, cloud: Tensor) -> Tensor:
    """Displace each coordinate by noise of the other two: (B, N, 3) -> (B, N, 3)."""
    frequency = rng.log_uniform(1, 1, bounds=WARP_FREQUENCY)
    amplitude = rng.uniform(1, 1, high=MAX_WARP) * rng.bernoulli(1, 1, p=WARP_PROB)
    key = rng.key[:, None, None] + arange_axes(cloud)
    return cloud + fractal_noise(cloud.roll(1, 2), cloud.roll(2, 2), key, frequency, amplitude)


def stacks(ids: Tensor, seed: int = 0, points: int = 1024) -> tuple[Tensor, Tensor, Tensor]:
    """Generate a labelled toy data set of one primitive stacked on another.

    Returns clouds (B, N, 3), class labels (B,) equal to 3 * upper type + lower type, and each
    point's primitive type (B, N).
    """
    rng = HashRNG(ids, seed)
    half_extent = rng.log_uniform(2, 3, bounds=(0.4, 1))
    types = rng.uniform(2, high=3).long()
    unit_points, primitive_index = sample_primitive_surfaces(
        rng, half_extent, types, torch.ones_like(half_extent[..., :1]), points
    )
    x, y, z = unit_points.unbind(2)
    y = y + 1 - 2 * primitive_index  # primitive 0 is above y = 0, and primitive 1 below
    cloud = torch.stack([x, y, z], 2) * gather_rows(half_extent, primitive_index)
    labels = 3 * types[:, 0] + types[:, 1]
    return normalise_points(cloud), labels, types.gather(1, primitive_index)


# Our jointed shapes, which have no up axis: trees of limbs, each a tapered capsule.

ROOT_RADIUS, MIN_RADIUS = (0.08, 0.45), 0.025
LIMB_LENGTH, LIMB_TAPER = (0.15, 0.8), (0.4, 1.15)  # the taper is the tip's radius over the base's
CHAIN_PROB, BRANCH_RADIUS = 0.55, 0.8  # a limb extends the previous one, or is a thinner branch
MIN_LIMBS = 3
AXIS_SCALE = (0.7, 1.0)  # per axis, which makes cross-sections elliptical
JOINTED_PERIOD = 4  # in `mixed`


class Limbs(NamedTuple):
    base: Tensor  # (B, P, 3)
    axis: Tensor  # (B, P, 3) unit vectors
    length: Tensor  # (B, P, 1)
    base_radius: Tensor  # (B, P, 1)
    tip_radius: Tensor  # (B, P, 1)

    def get_squared_radius(self, axial_offset: Tensor) -> Tensor:
        """Return the squared cross-section radius at `axial_offset`; negative beyond the caps."""
        fraction = (axial_offset / self.length).clamp(0, 1)
        radius = self.base_radius.lerp(self.tip_radius, fraction)
        return radius.square() - (axial_offset - fraction * self.length).square()


def jointed(ids: Tensor, seed: int = 0, points: int = 1024, P: int = 12) -> Tensor:
    """Generate the outer surface of a tree of up to P limbs: (B,) -> (B, N, 3).

    Half of the clouds are mirrored. If too many samples fall inside other limbs, points repeat.
    """
    rng = HashRNG(ids, seed)
    limbs = sample_limbs(rng, P)
    limb_count = rng.uniform(1, 1, low=MIN_LIMBS - 1, high=P + 1).ceil()
    is_active = arange_primitives(limbs.base) < limb_count
    cloud = sample_limb_surfaces(rng, limbs, is_active, 2 * points)  # oversample for rejection
    is_rejected = (is_inside_limbs(limbs, cloud) & is_active).any(1)

    symmetric = rng.bernoulli(1, p=0.5)  # mirror the side that has more points
    x = cloud[..., X]
    majority_side = (x.sign() * ~is_rejected).sum(1, keepdim=True).sign()
    is_rejected |= symmetric & (x * majority_side < 0)
    kept_index = select_cyclic(~is_rejected, points)
    cloud = gather_rows(cloud, kept_index) * rng.log_uniform(1, 3, bounds=AXIS_SCALE)
    reflected = (symmetric & rng.bernoulli(points, p=0.5))[..., None] & (arange_axes(cloud) == X)
    return normalise_points(torch.where(reflected, -cloud, cloud))


def sample_limbs(rng: HashRNG, P: int) -> Limbs:
    """Sample P limbs. Each starts at the root (joint 0) or at the tip of an earlier limb."""
    radii = rng.log_uniform(1, 1, bounds=ROOT_RADIUS)
    joints = torch.zeros_like(radii).expand(-1, 1, 3)
    axis, limbs = joints, []
    for last_joint in range(P):
        chained = rng.bernoulli(1, 1, p=CHAIN_PROB)
        random_joint = (rng.uniform(1).square() * last_joint).long()  # biased towards the root
        joint = torch.where(chained[..., 0], last_joint, random_joint)
        base, joint_radius = gather_rows(joints, joint), gather_rows(radii, joint)

        perturbation = F.normalize(rng.uniform(1, 3, low=-1), dim=2)
        axis = F.normalize(perturbation + chained * axis, dim=2)
        length = rng.log_uniform(1, 1, bounds=LIMB_LENGTH) + joint_radius / 2
        taper = rng.log_uniform(1, 1, bounds=LIMB_TAPER)
        base_radius = joint_radius * torch.where(chained, 1, BRANCH_RADIUS * taper)
        base_radius = base_radius.clamp_min(MIN_RADIUS)
        tip_radius = (base_radius * taper).clamp_min(MIN_RADIUS)

        limbs.append(Limbs(base, axis, length, base_radius, tip_radius))
        joints = torch.cat([joints, base + length * axis], 1)
        radii = torch.cat([radii, tip_radius], 1)
    return Limbs(*(torch.cat(field, 1) for field in zip(*limbs, strict=True)))


def sample_limb_surfaces(rng: HashRNG, limbs: Limbs, is_active: Tensor, points: int) -> Tensor:
    """Sample points (B, N, 3) on the active limbs, approximately in proportion to area."""
    diameter = limbs.base_radius + limbs.tip_radius
    area = diameter * (limbs.length + diameter) * is_active
    primitive_index = sample_categorical(area[..., 0], rng.uniform(points))
    limb = Limbs(*(gather_rows(field, primitive_index) for field in limbs))  # one for each point
    start, end = -limb.base_radius, limb.length + limb.tip_radius
    axial_offset = start.lerp(end, rng.uniform(points, 1))
    direction = rng.uniform(points, 3, low=-0.999, high=0.999).erfinv()  # isotropic Gaussian
    outward = F.normalize(torch.linalg.cross(limb.axis, direction), dim=2)
    radius = limb.get_squared_radius(axial_offset).clamp_min(0).sqrt()
    return limb.base + axial_offset * limb.axis + radius * outward


def is_inside_limbs(limbs: Limbs, cloud: Tensor) -> Tensor:
    """Test each point against each limb: (B, P, N). A margin excludes the limb's own surface."""
    offset = cloud.mT.contiguous()[:, None] - limbs.base[..., None]  # (B, P, 3, N)
    axial_offset = (offset * limbs.axis[..., None]).sum(2)
    squared_radial_offset = offset.square().sum(2) - axial_offset.square()
    return squared_radial_offset < 0.95 * limbs.get_squared_radius(axial_offset) - 1e-5


def mixed(ids: Tensor, seed: int = 0, points: int = 1024) -> Tensor:
    """Generate `jointed` for every fourth id and `solids` for the others: (B,) -> (B, N, 3)."""
    is_jointed = ids % JOINTED_PERIOD == 0
    if not ids.is_cpu or torch.compiler.is_compiling():  # graph capture needs static shapes
        candidates = jointed(ids, seed, points), solids(ids, seed, points)
        return torch.where(is_jointed[:, None, None], *candidates)
    clouds = torch.empty(len(ids), points, 3)
    for mask, generate in ((is_jointed, jointed), (~is_jointed, solids)):
        if mask.any():
            clouds[mask] = generate(ids[mask], seed, points)
    return clouds


# Tensor utilities


def arange_axes(reference: Tensor) -> Tensor:
    """Return [X, Y, Z] on the device of `reference`."""
    return torch.arange(3, device=reference.device)


def arange_primitives(reference: Tensor) -> Tensor:
    """Return the primitive indices (P, 1) of a `reference` tensor (B, P, ...)."""
    return torch.arange(reference.shape[1], device=reference.device)[:, None]


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Index each cloud's rows: `values` (B, P, C) at `index` (B, N) -> (B, N, C)."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))


def sample_categorical(weights: Tensor, u: Tensor) -> Tensor:
    """Sample indices (B, N) in proportion to `weights` (B, F), given uniform numbers u (B, N)."""
    cumulative = weights.cumsum(1)
    total, boundaries = cumulative[:, -1:], cumulative[:, :-1].contiguous()
    return torch.searchsorted(boundaries, u * total, right=True)


def select_cyclic(mask: Tensor, count: int) -> Tensor:
    """Return the first `count` indices at which `mask` (B, F) is true, cycling if too few are."""
    cumulative_count = mask.cumsum(1)
    rank = torch.arange(count, device=mask.device) % cumulative_count[:, -1:]
    return torch.searchsorted(cumulative_count, rank, right=True)


def rotate_2d(a: Tensor, b: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the coordinates (a, b) anticlockwise by `angle` radians. Arguments broadcast."""
    cos, sin = angle.cos(), angle.sin()
    return a * cos - b * sin, a * sin + b * cos
