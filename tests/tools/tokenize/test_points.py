import re

import numpy as np
import pytest
import trimesh

from rowforge.core.errors import BadInput
from rowforge.tools.tokenize.points import choose, sample_points

BOX = trimesh.creation.box((4, 2, 1))
OBJ = BOX.export(file_type="obj")


def points(path, count=8192, seed=0):
    return sample_points(path, count, seed)[0]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def test_points_cover_the_surface_evenly_with_outward_normals(tmp_path):
    positions, normals = np.split(points(saved(tmp_path, "box.obj", OBJ)), 2, axis=1)
    half_sides = np.array([0.96, 0.48, 0.24])
    np.testing.assert_allclose((positions / half_sides * normals).sum(1), 1, atol=1e-6)
    assert (abs(positions) <= half_sides + 1e-6).all() and abs(positions.mean(0)).max() < 0.02
    np.testing.assert_allclose(abs(normals).mean(0), np.array([2, 4, 8]) / 14, atol=0.02)


def test_faces_are_chosen_by_their_area():
    areas = np.array([0, 3, 0, 1, 4, 2, 0])
    chosen = choose(areas, 20_000, np.random.default_rng(0))
    assert areas[chosen].all()
    np.testing.assert_allclose(np.bincount(chosen, minlength=7) / 20_000, areas / 10, atol=0.01)


@pytest.mark.parametrize("name", ["spot", "spot_quads", "koala", "wingnut"])
def test_moving_or_scaling_a_mesh_changes_its_points_by_rounding_only(shared, tmp_path, name):
    path = shared / "data/meshes" / f"{name}.obj"
    for scale, shift in ((37.5, (100, -250, 3)), (1e-4, (0, 0.01, 0))):

        def moved(match, scale=scale, shift=shift):
            return "v " + " ".join(map(str, np.array(match[1].split(), float) * scale + shift))

        text = re.sub(r"(?m)^v (.*)$", moved, path.read_text())
        np.testing.assert_allclose(points(saved(tmp_path, "moved.obj", text)), points(path), atol=1e-6)
    assert abs(points(path, seed=1) - points(path)).max() > 0.5


FORMS = {
    "binary.ply": BOX.export(file_type="ply"),
    "text.ply": BOX.export(file_type="ply", encoding="ascii"),
    "binary.STL": BOX.export(file_type="stl"),
    "text.stl": BOX.export(file_type="stl_ascii"),
    "box.glb": BOX.export(file_type="glb"),
    "box.off": BOX.export(file_type="off"),
    "windows.obj": "\ufeff" + OBJ[OBJ.index("\nv ") + 1 :].replace("\n", "\r\n"),
    "indented.obj": OBJ.replace("\nv ", "\n  v\t").replace("\nf ", " # corner\n f  "),
    "code page.obj": ("# Möbel\n" + OBJ).encode("cp1252"),
    "textured.obj": "mtllib lost.mtl\nvt 0 0\nusemtl a\n" + re.sub(r"(?<= )(\d)\b(?!\.)", r"\1/1", OBJ),
    "stray vertex.obj": OBJ + "\nv 90 90 90\n",
    "relative.obj": re.sub(r"(?<= )(\d)\b(?!\.)", lambda match: str(int(match[1]) - 9), OBJ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_mesh_gives_the_same_points(tmp_path, name):
    np.testing.assert_allclose(
        points(saved(tmp_path, name, FORMS[name])), points(saved(tmp_path, "a.obj", OBJ)), atol=1e-6
    )


def test_relative_indices_count_back_from_their_own_line(tmp_path):
    soup = "".join("".join(f"v {x} {y} {z}\n" for x, y, z in corners) + "f -3 -2 -1\n" for corners in BOX.triangles)
    np.testing.assert_allclose(points(saved(tmp_path, "soup.obj", soup)), points(saved(tmp_path, "a.obj", OBJ)))


def test_the_parts_of_a_scene_are_placed_by_their_transforms(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(BOX, transform=trimesh.transformations.translation_matrix((6, 0, 0)))
    scene.add_geometry(BOX, transform=np.diag([-1, 1, 1, 1]))
    found = points(saved(tmp_path, "two.glb", scene.export(file_type="glb")))
    assert abs(found[:, 0]).min() == pytest.approx(0.192) and (found[:, 1:3] * found[:, 4:]).min() >= 0


@pytest.fixture(scope="module")
def torus():
    """Half of its normals face the centre."""
    mesh = trimesh.creation.torus(2, 0.7, major_sections=60, minor_sections=24)
    around = mesh.vertices * (1, 1, 0)
    return np.hstack([mesh.vertices, trimesh.unitize(mesh.vertices - 2 * trimesh.unitize(around))])


def test_every_form_of_a_point_cloud_keeps_its_normals(tmp_path, torus):
    np.save(tmp_path / "a.npy", torus)
    np.savetxt(tmp_path / "a.xyz", torus)
    np.savetxt(tmp_path / "commas.xyz", torus * (9, 9, 9, 1, 1, 1) + (1, 2, 3, 0, 0, 0), delimiter=",", header="scan")
    properties = "".join(f"property double {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
    header = f"ply\nformat {{}} 1.0\nelement vertex {len(torus)}\n{properties}end_header\n"
    saved(tmp_path, "text.ply", header.format("ascii") + (tmp_path / "a.xyz").read_text())
    saved(tmp_path, "binary.ply", header.format("binary_little_endian").encode() + torus.astype("<f8").tobytes())
    expected = torus * ((0.96 / 2.7,) * 3 + (1,) * 3)
    for path in tmp_path.iterdir():
        found, notes = sample_points(path, 2 * len(torus), 0)
        np.testing.assert_allclose(
            found[: len(torus)], expected[np.random.default_rng(0).permutation(len(torus))], atol=1e-6
        )
        assert notes == [] and (found[: len(torus)] == found[len(torus) :]).all()


@pytest.mark.parametrize("colours", [0, 3])
def test_missing_normals_are_estimated_and_a_note_says_so(tmp_path, torus, colours):
    np.save(tmp_path / "true.npy", torus)
    np.save(tmp_path / "bare.npy", np.hstack([torus[:, :3], np.full((len(torus), colours), 255)]))
    found, (note,) = sample_points(tmp_path / "bare.npy", 2000, 0)
    assert "estimated" in note and (found * points(tmp_path / "true.npy", 2000))[:, 3:].sum(1).min() > 0.95


BAD = {
    "nothing.obj": ("", "the file is empty"),
    "comments.obj": ("# no geometry\no thing\n", "the mesh is empty"),
    "nothing.stl": (bytes(84), "the mesh is empty"),
    "line.obj": ("v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "the mesh is empty: its faces have no area"),
    "dot.obj": ("v 1 1 1\nf 1 1 1\n", "all its points are in one place"),
    "few.obj": ("v 0 0 0\nv 1 0 0\nv 0 1 0\n", "no faces, and 3 points"),
    "nan.obj": ("v 0 0 0\nv 1 0 nan\nv 0 1 0\nf 1 2 3\n", "NaN"),
    "word.obj": ("v 0 0 0\nv 1 0 x\nv 0 1 0\nf 1 2 3\n", "line 2"),
    "index.obj": ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "vertex 9"),
    "from zero.obj": ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2\n", "line 4"),
    "cut.glb": (FORMS["box.glb"][:-99], "can't be read as GLB"),
    "cut.ply": (FORMS["binary.ply"][:-30], "can't be read as PLY"),
    "cut text.ply": (FORMS["text.ply"][:-32], "cut off"),
    "cut.stl": (FORMS["binary.STL"][:-30], "cut off"),
    "cut text.stl": (FORMS["text.stl"][:-300], "cut off"),
    "flat.xyz": ("1 2\n3 4\n", "x y z"),
    "box.fbx": (OBJ, "must end in"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_and_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(BadInput, match=f"{name}: .*{message}"):
        points(saved(tmp_path, name, content))
