"""examples/segmentation: it learns, scores, resumes after a kill, runs under torchrun, and names a bad file."""

import importlib
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from cases import assert_same_bits
from spconv._demo.street import labelled_street_scan

pytestmark = pytest.mark.slow

pytest.importorskip("tqdm")
image = pytest.importorskip("matplotlib.image")

TRAIN = Path(__file__).parents[3] / "examples" / "segmentation" / "train.py"
POINTS = 300


@pytest.fixture(scope="module")
def streets():
    scans = [labelled_street_scan(seed) for seed in range(3)]
    return [(points[:: len(points) // POINTS][:POINTS], ids[:: len(ids) // POINTS][:POINTS]) for points, ids in scans]


@pytest.fixture
def folder(tmp_path, streets):
    """Two scans to train on and three to validate on. The first ten points of each are unlabelled."""
    for name, (points, ids) in zip(["00/0", "10/0", "08/0", "08/1", "08/2"], streets[:2] + streets, strict=True):
        sequence = tmp_path / "sequences" / name[:2]
        labels = np.where(np.arange(POINTS) < 10, 52, ids) | (7 << 16)
        for file, values in (f"velodyne/{name[3]}.bin", points), (f"labels/{name[3]}.label", labels.astype("<u4")):
            (sequence / file).parent.mkdir(parents=True, exist_ok=True)
            values.tofile(sequence / file)
    return tmp_path


@pytest.fixture
def example(monkeypatch):
    """Imports one of the example's modules."""
    monkeypatch.syspath_prepend(TRAIN.parent)
    return importlib.import_module


@pytest.fixture
def train(example, monkeypatch, capsys):
    """Runs the script in this process, and returns what it printed."""

    def train(*arguments):
        monkeypatch.setattr(sys, "argv", [str(TRAIN), *map(str, arguments)])
        runpy.run_path(str(TRAIN), run_name="__main__")
        return capsys.readouterr().out

    return train


def options(folder, device, steps, out="out"):
    small = ["--width", "4", "--voxel-size", "0.5", "--batch-size", "2", "--learning-rate", "0.03"]
    return [folder, *small, "--device", device, "--steps", str(steps), "--out", folder / out]


def saved(out):
    return torch.load(out / "checkpoint.pt", "cpu", weights_only=True)


def test_loss_is_the_cross_entropy_of_the_labelled_points(example, device):
    logits = torch.randn(20, 19, device=device, requires_grad=True)
    rows, labels = torch.randint(20, (200,), device=device), torch.randint(-1, 3, (200,), device=device)
    actual = example("train").point_loss(logits, rows, labels)
    expected = torch.nn.functional.cross_entropy(logits[rows], labels, ignore_index=-1)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, logits)] for loss in (actual, expected)))
    assert example("train").point_loss(logits, rows, torch.full_like(labels, -1)) == 0


def test_scores_of_a_worked_case(example, device):
    labels, predicted = torch.tensor([[0, 0, 0, 8, 8, -1], [0, 0, 8, 8, 1, 0]], device=device)
    text = example("report").scores(example("report").confusion(labels, predicted).cpu())
    for line in r"car +3 +66.7%", r"road +2 +33.3%", r"bicycle +0 +-", "50.0% over the 2 classes", "60.0% of 5 lab":
        assert re.search(line, text)


def test_without_a_folder_the_scans_are_labelled_streets(example):
    scans = example("scans")
    training, validation = scans.splits(None)
    assert not set(training.seeds) & set(validation.seeds)
    points, labels = validation[0]
    heights = {name: points[labels == at, 2] + 1.73 for at, name in enumerate(scans.CLASSES) if at in labels}
    assert set(heights) == {"car", "person", "road", "sidewalk", "building", "vegetation", "trunk", "pole"}
    assert heights["road"].abs().max() < 0.05
    assert heights["sidewalk"].max() < 0.2 < heights["car"].min() < heights["car"].max() < 1.6


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_learns_and_reports(train, folder, precision, device):
    text = train(*options(folder, device, 20), "--precision", precision)
    losses = saved(folder / "out")["losses"]
    assert losses[-3:].mean() < 0.75 * losses[0]
    assert float(re.search(r"Loss: (\S+),", text)[1]) == pytest.approx(float(losses.mean()), abs=1e-4)
    assert "2 scans to train on, 3 to validate on" in text
    assert re.search(rf"Accuracy: [\d.]+% of {3 * (POINTS - 10)} labelled points", text)
    assert image.imread(folder / "out" / "prediction.png").shape[1] > 1000


def test_int8_is_scored_beside_the_model(train, folder, device):
    text = train(*options(folder, device, 10), "--int8", "--precision", "bf16")
    assert re.search(r"\n[1-9]\d of 50 convolutions are int8", text)
    before, after = map(float, re.findall(r"Accuracy: ([\d.]+)%", text))
    assert abs(before - after) < 3


def test_a_killed_run_resumes_to_the_same_bits(train, folder, device):
    arguments = [*options(folder, device, 12), "--save-every", "2"]
    checkpoint = folder / "out" / "checkpoint.pt"
    with subprocess.Popen([sys.executable, TRAIN, *arguments]) as process:
        # The kill falls, as a rule, while the second checkpoint is half written.
        while process.poll() is None and not (checkpoint.exists() and any(checkpoint.parent.glob("*.partial"))):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    step = saved(folder / "out")["step"]
    assert step < 12
    assert f"after step {step}\n" in train(*arguments)
    train(*options(folder, device, 12, "unbroken"))
    assert_same_bits(*([saved(folder / out)[key] for key in ("model", "losses")] for out in ("out", "unbroken")))

    with pytest.raises(SystemExit, match=r"^error: \S+checkpoint.pt is from a run with steps 12;"):
        train(*options(folder, device, 13))
    with pytest.raises(SystemExit, match=r"^error: \S+checkpoint.pt is from a run with data SemanticKitti, scans 2;"):
        train(*arguments[1:])
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    with pytest.raises(SystemExit, match=r"^error: \S+checkpoint.pt is damaged"):
        train(*arguments)


def test_a_damaged_checkpoint_is_refused(train, folder):
    arguments, path = options(folder, "cpu", 1), folder / "out" / "checkpoint.pt"
    train(*arguments)
    good, state = path.read_bytes(), saved(folder / "out")
    name, weight = max(state["model"].items(), key=lambda item: item[1].numel())
    flipped = bytearray(good)
    flipped[good.index(weight.numpy().tobytes())] ^= 1
    models = [{}, state["model"] | {name: weight[1:]}, state["model"] | {name: weight * torch.nan}]
    edits = [{"step": 5}, {"losses": torch.zeros(7)}, {"optimizer": None}, *({"model": model} for model in models)]
    for edit in None, *edits:
        path.write_bytes(flipped) if edit is None else torch.save(state | edit, path)
        with pytest.raises(SystemExit, match=r"^error: \S+checkpoint.pt is damaged"):
            train(*arguments)


def test_a_diverged_run_leaves_the_last_good_checkpoint(example, folder, monkeypatch):
    script = example("train")
    monkeypatch.setattr(script, "learning_rate", lambda step, _: 0.01 if step < 2 else 1e6)
    monkeypatch.setattr(sys, "argv", ["train", *map(str, options(folder, "cpu", 6)), "--save-every", "2"])
    with pytest.raises(ValueError, match=r"diverged by step 4; \S+ is left as it was"):
        script.run(script.parse_arguments())
    assert saved(folder / "out")["step"] == 2


def test_two_writers_do_not_share_a_temporary_file(example, tmp_path):
    save, path = example("checkpoints").save_checkpoint, tmp_path / "checkpoint.pt"

    class Interrupts:
        def __reduce__(self):
            save({"writer": "second", "weights": torch.ones(9999)}, path)
            return str, ("first",)

    save({"writer": Interrupts()}, path)
    assert torch.load(path, weights_only=False) == {"writer": "first"}
    assert list(tmp_path.iterdir()) == [path]


def test_two_processes_under_torchrun(folder, device):
    """On a GPU they share it, and the norms are SyncBatchNorm."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", TRAIN, *options(folder, device, 2), "--backend", "gloo"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    text = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    assert f"2 x {device}" in text
    assert re.findall(r"of (\d+) labelled points", text) == [str(3 * (POINTS - 10))]  # once, and each scan once
    assert saved(folder / "out")["losses"].isfinite().all()


BAD_FILES = {
    "cut scan": ("00/velodyne/0.bin", lambda data: data[:-4], "is truncated"),
    "empty scan": ("08/velodyne/1.bin", lambda _: b"", "is truncated"),
    "cut labels": ("08/labels/2.label", lambda data: data[:-4], "does not match its scan"),
    "long labels": ("10/labels/0.label", lambda data: data * 2, "does not match its scan"),
    "no labels": ("10/labels/0.label", None, ""),
    "unknown id": ("00/labels/0.label", lambda data: b"\x02\0\0\0" + data[4:], "holds the id 2,"),
    "nan": ("10/velodyne/0.bin", lambda data: b"\xff" * 4 + data[4:], "not finite"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_file_gets_one_line_that_names_it(train, folder, case):
    name, damage, cause = BAD_FILES[case]
    path = folder / "sequences" / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(name)}.*{cause}.*$"):
        train(*options(folder, "cpu", 1))


def test_folder_of_another_layout(train, tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .* has no sequences/NN/velodyne"):
        train(*options(tmp_path, "cpu", 1))
