"""`read_points`: each format gives the same points, and a file that is damaged or implausible is refused."""

import io
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from spconv._demo.street import street_scan
from spconv.utils import read_points

POINTS = np.array([[1.5, -2.25, 0.125, 7], [1000.5, 3, -4, 0], [0, 0.5, 12, 255]], "<f4")
ROWS = "1.5 -2.25 0.125 7\n1000.5 3 -4 0\n0 0.5 12 255\n"
RECORDS = np.rec.fromarrays(POINTS.T[[3, 0, 1, 2]], names="intensity,x,y,z")
LIBRARIES = {".pcd": "pypcd4", ".ply": "trimesh"}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def pcd(data, kind, fields="x y z intensity", points=3):
    sizes = f"SIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH {points}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0"
    return f"# .PCD\nVERSION 0.7\nFIELDS {fields}\n{sizes}\nPOINTS {points}\nDATA {kind}\n".encode() + data


def ply(data, kind, names="x y z scalar_Intensity", more=""):
    properties = "".join(f"property float {name}\n" for name in names.split())
    return f"ply\nformat {kind} 1.0\nelement vertex 3\n{properties}{more}end_header\n".encode() + data


@pytest.fixture
def written(tmp_path):
    def write(name, data):
        if library := LIBRARIES.get(Path(name).suffix):
            pytest.importorskip(library)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def street():
    return street_scan()[:18_480]  # a whole number of points at any width up to 8


GOOD = {
    "kitti.bin": POINTS.tobytes(),
    "fortran.npy": npy(np.asfortranarray(POINTS, ">f8")),
    "records.npy": npy(RECORDS),
    "ascii.pcd": pcd(ROWS.encode(), "ascii"),
    "binary.pcd": pcd(RECORDS.tobytes(), "binary", "intensity x y z"),
    "ascii.ply": ply(ROWS.encode(), "ascii"),
    "big.ply": ply(POINTS.astype(">f4").tobytes(), "binary_big_endian"),
    "mesh.ply": ply(
        f"{ROWS}3 0 1 2\n".encode(), "ascii", more="element face 1\nproperty list uchar int vertex_indices\n"
    ),
    "plain.XYZ": ROWS,
    "counted.pts": f"3\n{ROWS}",
    "numpy.txt": f"# x y z intensity\n{ROWS}",
    "windows.csv": "\ufeffA scan\r\n\r\n"
    + f"X(m) Y(m) Z(m) I\n{ROWS}".replace(" ", ",").replace("\n", ",\r\n")
    + ",,,",
    "german.csv": f"x y z i\n{ROWS}".replace(" ", ";").replace(".", ","),
    "tabs.tsv": ROWS.replace(" ", "\t"),
    "named.csv": 'class,intensity,z,y,x\n"a, b",7,0.125,-2.25,1.5\ncar,0,-4,3,1000.5\n,255,12,0.5,0\n',
}


@pytest.mark.parametrize("name", GOOD)
def test_each_format_gives_the_points(written, name):
    points = read_points(str(written(name, GOOD[name])))
    np.testing.assert_array_equal(points, POINTS)
    assert points.flags.writeable and points.flags.c_contiguous and points.dtype.isnative


@pytest.mark.parametrize("name", ["map.las", "map.laz"])
def test_las_keeps_millimetres_at_map_coordinates(tmp_path, name):
    laspy = pytest.importorskip("laspy")
    if name.endswith(".laz"):
        pytest.importorskip("lazrs")
    cloud, expected = laspy.create(point_format=0), POINTS + np.array([691_234.001, 5_334_567.002, 512, 0])
    cloud.header.offsets, cloud.header.scales = [691_000, 5_334_000, 0], [0.001] * 3
    cloud.x, cloud.y, cloud.z, cloud.intensity = *expected.T[:3], POINTS[:, 3].astype(np.uint16)
    cloud.write(path := tmp_path / name)
    np.testing.assert_allclose(read_points(path), expected, rtol=0, atol=1e-6)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        read_points(path)


def test_packed_colours_become_three_columns(written):
    packed = np.c_[POINTS[:, :3].view("<u4"), np.uint32([0xFF102030] * 3)]
    assert read_points(written("a.pcd", pcd(packed.tobytes(), "binary", "x y z rgb")))[0, 3:].tolist() == [16, 32, 48]


BAD = {
    "empty.ply": (b"", "is empty"),
    "no_rows.npy": (npy(POINTS[:0]), "holds no points"),
    "cut.bin": (POINTS.tobytes()[:-4], "truncated.* 16-byte.*--columns"),
    "cut.pcd.bin": (POINTS.tobytes(), "truncated.* 20-byte"),
    "doubles.bin": (np.random.default_rng(0).random((99, 4)).tobytes(), "implausible.*float64"),
    "integers.bin": (np.arange(400, dtype="<i4").tobytes(), "implausible.*integers"),
    "text.bin": (ROWS * 16, "implausible.*text"),
    "cut.npy": (npy(POINTS)[:-4], "truncated"),
    "cut_header.npy": (npy(POINTS)[:20], "truncated"),
    "objects.npy": (npy(POINTS.astype(object)), "not a NumPy array of numbers"),
    "flat.npy": (npy(POINTS[:, :2]), r"not float32 \[3, 2\]"),
    "transposed.npy": (npy(np.ones((3, 500))), "transposed"),
    "cut.pcd": (pcd(POINTS[:2].tobytes(), "binary"), "names 3 points, and it holds 2"),
    "other.pcd": (b"\xff\xd8 a picture", "not a .pcd file"),
    "cut.ply": (ply(POINTS[:2].tobytes(), "binary_little_endian"), "truncated"),
    "cut_ascii.ply": (ply(ROWS.encode()[:32], "ascii"), "truncated"),
    "no_z.pcd": (pcd(ROWS.encode(), "ascii", "x y a b"), "no numbers named z"),
    "cut.pts": (f"4\n{ROWS}", "names 4 points, and holds 3"),
    "ragged.txt": (f"{ROWS}1 2 3\n", "line 4 has 3 columns"),
    "word.txt": (f"{ROWS}\n1 two 3 4\n", "line 5 has 'two'"),
    "error.csv": ("x,y,z\n1,2,3\n#DIV/0!,2,3\n", "line 3 has '#DIV/0!'"),
    "bad_first.txt": (f"1 2\n{ROWS}", "line 1 is neither"),
    "unnamed.csv": ("lat,lon,alt\n48.1,11.5,512\n", "line 1 is neither"),
    "thousands.csv": ("1,234;2,500;3,000\n", "line 1 has '1,234'.*decimals"),
    "numbered.txt": ("".join(f"{row} 1.5 2.5 3.5\n" for row in range(20)), "first column counts the rows"),
    "utf16.txt": (ROWS.encode("utf-16"), "not UTF-8"),
    "scan.e57": (b"ASTM", "none of the known endings"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_file_gets_one_line_that_names_it(written, name):
    data, cause = BAD[name]
    with pytest.raises(ValueError, match=f"^.*{re.escape(name)}.*{cause}.*$"):
        read_points(written(name, data))


@pytest.mark.parametrize("columns", [3, 5, 6, 7, 8])
def test_a_bin_of_another_width_is_refused_until_that_is_given(written, street, columns):
    points = np.c_[street, np.random.default_rng(0).integers(32, size=(len(street), 4))][:, :columns].astype("<f4")
    path = written("scan.bin", points.tobytes())
    with pytest.raises(ValueError, match=f"implausible as 4 columns.* every {columns}.*--columns"):
        read_points(path)
    np.testing.assert_array_equal(read_points(path, columns), points)


def test_a_wrong_count_of_columns_is_refused(written, street):
    with pytest.raises(ValueError, match="implausible as 5 columns"):
        read_points(written("scan.bin", street.tobytes()), 5)
    with pytest.raises(ValueError, match="has 4 columns, not 5"):
        read_points(written("scan.npy", npy(POINTS)), 5)
    with pytest.raises(ValueError, match="at least 3"):
        read_points(written("scan.bin", street.tobytes()), 0)


def test_a_missing_library_is_named(written, monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(ImportError, match="pip install laspy"):
        read_points(written("scan.las", b"LASF"))


@pytest.mark.parametrize(
    ("name", "library", "shape"),
    [
        ("nuscenes_sweep.pcd.bin", "numpy", (34_688, 5)),
        ("clouds/lamppost.pcd", "pypcd4", (1771, 3)),
        ("clouds/251370668.pcd", "pypcd4", (69_088, 4)),
        ("clouds/source.ply", "trimesh", (69_792, 4)),
        ("clouds/vegetation_1_3.las", "laspy", (10_683, 4)),
    ],
)
def test_real_file(name, library, shape):
    pytest.importorskip(library)
    if "SPCONV_TEST_DATA" not in os.environ:
        pytest.skip("SPCONV_TEST_DATA does not name a folder of real scans")
    assert read_points(Path(os.environ["SPCONV_TEST_DATA"], name)).shape == shape
