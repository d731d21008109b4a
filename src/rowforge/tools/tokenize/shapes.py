"""Reading a file as a surface of triangles, or as a cloud of points."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from rowforge.core.errors import BadInput

MESHES = (".obj", ".ply", ".stl", ".glb", ".off")
CLOUDS = (".xyz", ".npy")


@dataclass(frozen=True)
class Surface:
    triangles: np.ndarray  # [faces, corner, axis]


@dataclass(frozen=True)
class Cloud:
    positions: np.ndarray
    normals: np.ndarray | None


def read_shape(path: Path) -> Surface | Cloud:
    kind = path.suffix.lower()
    if not path.is_file():
        raise BadInput("not a regular file." if path.exists() else "no such file.")
    if kind not in MESHES + CLOUDS:
        raise BadInput(f"the name must end in one of {', '.join(MESHES + CLOUDS)}.")
    if not path.stat().st_size:
        raise BadInput("the file is empty.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return read_mesh(path, kind) if kind in MESHES else read_cloud(path, kind)
    except (BadInput, OSError):
        raise
    except Exception as error:  # The parsers raise whatever their first failing line does.
        raise BadInput(f"can't be read as {kind[1:].upper()} ({type(error).__name__}: {error}).") from None


def read_text(path: Path) -> str:
    # Only numbers matter, so a comment may be in any code page.
    return path.read_text(encoding="utf-8-sig", errors="replace")


def read_mesh(path: Path, kind: str) -> Surface | Cloud:
    # From memory, so that trimesh follows no reference to another file.
    scene = trimesh.load_scene(io.BytesIO(mesh_bytes(path, kind)), kind[1:], process=False, skip_materials=True)
    triangles, points = [], []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        part = scene.geometry[name]
        refuse_short_ply(part)
        vertices = trimesh.transform_points(part.vertices, transform)
        if isinstance(part, trimesh.Trimesh) and len(part.faces):
            mirrored = np.linalg.det(transform[:3, :3]) < 0
            triangles.append(vertices[part.faces[:, ::-1] if mirrored else part.faces])
        elif isinstance(part, trimesh.Trimesh | trimesh.PointCloud) and len(vertices):
            points.append(Cloud(vertices, ply_normals(part)))
    if triangles:
        return Surface(np.concatenate(triangles))
    if not points:
        raise BadInput("the mesh is empty: it has no faces and no points, or the file is cut off.")
    return points[0] if len(points) == 1 else Cloud(np.concatenate([part.positions for part in points]), None)


def mesh_bytes(path: Path, kind: str) -> bytes:
    if kind == ".obj":
        return tidy_obj(read_text(path)).encode()
    data = path.read_bytes()
    text_stl = kind == ".stl" and len(data) != 84 + 50 * int.from_bytes(data[80:84], "little")
    return read_text(path).encode() if text_stl or kind == ".off" else data


def tidy_obj(text: str) -> str:
    """The vertices and faces alone.

    trimesh skips indented lines and bad numbers without a word, and counts relative indices from the file's end.
    """
    lines, vertices, highest = [], 0, 0
    for number, line in enumerate(text.replace("\\\n", " ").split("\n"), start=1):
        keyword, *fields = line.partition("#")[0].split() or [""]
        try:
            if keyword == "v":
                x, y, z = map(float, fields[:3])
                lines.append(f"v {x} {y} {z}\n")
                vertices += 1
            elif keyword == "f":
                corners = [int(field.partition("/")[0]) for field in fields]
                if len(corners) < 3 or 0 in corners or min(corners) < -vertices:
                    raise ValueError
                highest = max(highest, *corners)
                lines.append(f"f {' '.join(str(k if k > 0 else vertices + 1 + k) for k in corners)}\n")
        except ValueError:
            raise BadInput(f"line {number}: {line.strip()!r:.80} is not a valid vertex or face.") from None
    if highest > vertices:
        raise BadInput(f"a face uses vertex {highest}, and there are {vertices}.")
    return "".join(lines)


def refuse_short_ply(part: trimesh.Trimesh | trimesh.PointCloud) -> None:
    """trimesh keeps what there is of a text file."""
    for name, element in part.metadata.get("_ply_raw", {}).items():
        columns = element.get("data")
        if isinstance(columns, dict) and any(len(column) < element["length"] for column in columns.values()):
            raise BadInput(f"the file is cut off: its header promises {element['length']} of `{name}`.")


def ply_normals(part: trimesh.Trimesh | trimesh.PointCloud) -> np.ndarray | None:
    vertex = part.metadata.get("_ply_raw", {}).get("vertex")
    if not vertex or not {"nx", "ny", "nz"} <= set(vertex["properties"]):
        return None
    return np.column_stack([vertex["data"][axis] for axis in ("nx", "ny", "nz")]).astype(np.float64)


def read_cloud(path: Path, kind: str) -> Cloud:
    if kind == ".npy":
        values = np.load(path, allow_pickle=False)
    else:
        text = read_text(path)
        values = np.loadtxt(io.StringIO(text), delimiter="," if "," in text else None, comments=("#", "//"), ndmin=2)
    if values.ndim != 2 or values.shape[1] not in (3, 6) or not len(values):
        raise BadInput(f"a point cloud is rows of x y z, or of x y z nx ny nz. This has the shape {values.shape}.")
    values = values.astype(np.float64)
    return Cloud(values[:, :3], values[:, 3:] if values.shape[1] == 6 else None)
