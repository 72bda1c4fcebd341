"""`python -m spconv demo`: what it reads, what it reports and how it fails."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from spconv.__main__ import _main
from spconv._demo.scan import place_on_grid
from spconv._demo.street import GROUND, RANGE, street_scan

pytestmark = pytest.mark.slow

# Voxels are 0.1 x 0.1 x 0.2 m from (-76.8, -76.8, -4). The first two points share one, and the last is out of reach.
# The cells (z, y, x) are (16, 768, 768) and (16, 768, 801). With padding, an odd coordinate reaches two sites of the
# next level; without it, as for z from level 3 on, an even one does.
POINTS = np.array([[0.05, 0.05, -0.7, 0.5], [0.06, 0.04, -0.7, 0.25], [3.35, 0.05, -0.7, 1], [999, 0, 0, 0]], "<f4")
VOXELS_BY_LEVEL = [2, 3, 3, 6, 6]


def voxels_by_level(report):
    return [int(count.replace(",", "")) for count in re.findall(r"^ +\d +([\d,]+) +\d+  \(", report, re.MULTILINE)]


@pytest.fixture
def scan(tmp_path):
    POINTS.tofile(tmp_path / "scan.bin")
    return tmp_path / "scan.bin"


BAD_FILES = {
    "missing.bin": (None, "No such file"),
    "cut.bin": (POINTS.tobytes()[:-4], "truncated.*--columns"),
    "millimetres.bin": ((POINTS[1:] * 1000).tobytes(), "fewer than the 2 voxels.* metres"),
    "nowhere.bin": (np.full((4, 4), np.nan, "<f4").tobytes(), "fewer than the 2 voxels"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_gets_one_line_that_names_it(tmp_path, capsys, name):
    data, cause = BAD_FILES[name]
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(name)}.*{cause}[^\n]*$"):
        _main(["demo", str(tmp_path / name)])
    assert capsys.readouterr().out == ""


def test_failure_as_the_shell_sees_it(tmp_path):
    missing = tmp_path / "missing.bin"
    result = subprocess.run([sys.executable, "-m", "spconv", "demo", missing], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"error: {missing}: No such file or directory"
    assert "Traceback" not in result.stderr


def test_report_of_a_worked_scan(scan, capsys, device):
    _main(["demo", str(scan), "--device", device])
    report = capsys.readouterr().out
    assert f"{scan}: 4 points\n" in report
    assert "1 of the points" in report
    assert voxels_by_level(report) == VOXELS_BY_LEVEL
    assert "weights are random" in report
    assert re.search(r"^\S+ +SubMConv3d\+BN\+ReLU +1 +2 +2 +[\d.]+ +[\d.]+ +- +\S+ +\S+$", report, re.MULTILINE)
    assert re.search(r"[\d.]+ ms forward and backward, synchronized", report)
    fused = device == "cuda"
    assert ("fused implicit GEMM" in report, "gather, GEMM, scatter-add" in report) == (fused, not fused)


def test_a_cloud_in_map_coordinates_keeps_its_centimetres():
    street = street_scan()[::50].astype(np.float64)
    cloud = street * [1, 1, 1, 65535] + [691_234.5, 5_334_567.8, 512.3, 0]
    cloud[0, :3], cloud[1] = 0, np.nan  # as sensors mark points without an echo
    low, high = [-76.8, -76.8, -4], [76.8, 76.8, 4.2]
    points, origin = place_on_grid(cloud, low + high)
    np.testing.assert_allclose(points[2:, :3].astype(np.float64) + origin, cloud[2:, :3], rtol=0, atol=1e-4)
    assert ((points[:, :3] >= low) & (points[:, :3] < high)).all(1).mean() > 0.98
    assert points[:, 3].max() == 1
    assert place_on_grid(street, low + high)[1] == [0, 0, 0]


def test_columns_option(tmp_path, capsys):
    np.pad(POINTS[:3] + np.float32([4000, -2000, 300, 0]), [(0, 0), (0, 2)]).tofile(tmp_path / "six.bin")
    _main(["demo", str(tmp_path / "six.bin"), "--columns", "6", "--device", "cpu"])
    assert re.search(r"3 points\n.* leaves out 0 of the points\nGrid +x 392[45]", capsys.readouterr().out)


def test_without_a_file_it_generates_a_street_and_says_so(tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    _main(["demo", "--plot", str(tmp_path / "street.png")])
    report = capsys.readouterr().out
    assert f"a generated street scene: {len(street_scan()):,} points" in report
    assert len(voxels_by_level(report)) == 5
    assert 0 < float(re.search(r"Gradient +norm (\S+)", report)[1]) < float("inf")
    picture = image.imread(tmp_path / "street.png")[..., :3]
    first_panel = picture[: len(picture) // 2, : picture.shape[1] // 3]
    assert (np.ptp(first_panel, axis=-1) > 0.3).sum() > 10_000  # only sites have colour


def test_plot_that_cannot_be_written(scan, tmp_path):
    pytest.importorskip("matplotlib")
    with pytest.raises(SystemExit, match=r"^error: .*nowhere.*No such file"):
        _main(["demo", str(scan), "--plot", str(tmp_path / "nowhere" / "plot.png")])


def test_street_is_like_a_real_scan():
    points = street_scan()
    np.testing.assert_array_equal(points, street_scan())
    assert 100_000 < len(points) < 128_000
    assert 2 < np.linalg.norm(points[:, :3], axis=1).min() < np.linalg.norm(points[:, :3], axis=1).max() < RANGE + 0.1
    assert points[:, 2].min() > GROUND - 0.1
    assert 0.4 < (points[:, 2] < GROUND + 0.2).mean() < 0.8


@pytest.mark.parametrize(
    ("name", "points"),
    [("kitti/velodyne/000001.bin", 120_268), ("nuscenes_sweep.pcd.bin", 34_688), ("waymo_xyz.npy", 198_130)],
)
def test_real_scan(capsys, name, points):
    if "SPCONV_TEST_DATA" not in os.environ:
        pytest.skip("SPCONV_TEST_DATA does not name a folder of real scans")
    _main(["demo", str(Path(os.environ["SPCONV_TEST_DATA"], name))])
    report = capsys.readouterr().out
    assert f"{points:,} points" in report
    assert points / 4 < voxels_by_level(report)[0] < points
