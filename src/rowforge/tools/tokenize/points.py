"""From a shape to the tokenizer's input: a fixed number of points with unit normals, centred and scaled."""

from pathlib import Path

import numpy as np

from rowforge.core.errors import BadInput
from rowforge.tools.tokenize.normals import NEIGHBOURS, estimate_normals
from rowforge.tools.tokenize.shapes import Cloud, Surface, read_shape

HALF_SIDE = 0.96


def sample_points(path: Path, count: int, seed: int) -> tuple[np.ndarray, list[str]]:
    """Gives float32 [count, 6], and notes. The draws depend on the seed alone, not on a file's place in a list."""
    generator = np.random.default_rng(seed)
    try:
        shape = read_shape(path)
        if isinstance(shape, Surface):
            return sample_surface(shape, count, generator).astype(np.float32), []
        points, estimated = sample_cloud(shape, count, generator)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    note = f"{path} is a point cloud without unit normals, so they were estimated from neighbouring points."
    return points.astype(np.float32), [note] * estimated


def fit_in_cube(positions: np.ndarray) -> np.ndarray:
    if not np.isfinite(positions).all():
        raise BadInput("a coordinate is NaN or infinite.")
    low, high = positions.reshape(-1, 3).min(0), positions.reshape(-1, 3).max(0)
    if (low == high).all():
        raise BadInput("the shape is empty: all its points are in one place.")
    return (positions - (low / 2 + high / 2)) * (HALF_SIDE / (high / 2 - low / 2).max())


def sample_surface(surface: Surface, count: int, generator: np.random.Generator) -> np.ndarray:
    triangles = fit_in_cube(surface.triangles)
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    if areas.sum() < 1e-12:
        raise BadInput("the mesh is empty: its faces have no area.")
    corner_weights = generator.dirichlet(np.ones(3), count)
    faces = choose(areas, count, generator)
    positions = np.einsum("pc,pca->pa", corner_weights, triangles[faces])
    return np.hstack([positions, normals[faces] / areas[faces, None]])


def choose(weights: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draws indices in proportion to `weights`, by halving the range with a fresh number each time.

    With a single number a draw, each of thousands of boundaries is a chance for rounding to pick another face, and
    a moved mesh gets several different points. Halving meets a dozen boundaries.
    """
    below = np.concatenate([[0], weights.cumsum()])
    low, high = np.zeros(count, np.int64), np.full(count, len(weights))
    for _ in range(len(weights).bit_length()):
        middle = (low + high) // 2
        left = generator.random(count) * (below[high] - below[low]) < below[middle] - below[low]
        low, high = np.where(left, low, middle), np.where(left, middle, high)
    return low


def sample_cloud(cloud: Cloud, count: int, generator: np.random.Generator) -> tuple[np.ndarray, bool]:
    chosen = generator.permutation(len(cloud.positions))[:count]
    positions = fit_in_cube(cloud.positions)[chosen]
    # Three more columns are as often colours as normals.
    given = cloud.normals is not None and np.allclose(np.linalg.norm(cloud.normals[chosen], axis=1), 1, atol=0.02)
    if cloud.normals is not None and given:
        normals = cloud.normals[chosen]
    elif len(positions) <= NEIGHBOURS:
        raise BadInput(f"it has no faces, and {len(positions)} points without normals are too few for a shape.")
    else:
        normals = estimate_normals(positions)
    return np.resize(np.hstack([positions, normals]), (count, 6)), not given  # A small cloud repeats.
