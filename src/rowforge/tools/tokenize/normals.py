"""Normals for a point cloud that has none (Hoppe et al., "Surface reconstruction from unorganized points", 1992)."""

import heapq

import numpy as np
import torch

NEIGHBOURS = 12


def estimate_normals(positions: np.ndarray) -> np.ndarray:
    """A point's normal is the direction in which its neighbours spread least."""
    points = torch.from_numpy(positions)
    nearest = [torch.cdist(part, points).topk(NEIGHBOURS, largest=False).indices for part in points.split(1024)]
    neighbours = torch.cat(nearest).numpy()
    spread = positions[neighbours] - positions[neighbours].mean(1, keepdims=True)
    normals = np.linalg.eigh(spread.transpose(0, 2, 1) @ spread).eigenvectors[:, :, 0]
    return normals * outward_signs(positions, normals, neighbours)[:, None]


def outward_signs(positions: np.ndarray, normals: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Spreads a sign from the farthest point, whose normal faces away from the centre, by the flattest paths."""
    agreement = np.einsum("pa,pna->pn", normals, normals[neighbours])
    links: list[list[tuple[int, float]]] = [[] for _ in positions]
    for point, (others, cosines) in enumerate(zip(neighbours.tolist(), agreement.tolist(), strict=True)):
        for other, cosine in zip(others, cosines, strict=True):
            links[point].append((other, cosine))
            links[other].append((point, cosine))
    signs = np.zeros(len(positions))
    for start in np.argsort(-np.linalg.norm(positions, axis=1)):  # Each separate part gets a start of its own.
        frontier = [(0.0, start, 1 if normals[start] @ positions[start] >= 0 else -1)]
        while frontier:
            _, point, sign = heapq.heappop(frontier)
            if not signs[point]:
                signs[point] = sign
                for other, cosine in links[point]:
                    if not signs[other]:
                        heapq.heappush(frontier, (-abs(cosine), other, sign if cosine >= 0 else -sign))
    return signs
