"""The scripts in examples/ and their readers, on tiny generated datasets."""

import importlib
import math
import re
import runpy
import sys
import timeit
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import harness, real_data
from ioukit.lab.experiments import read_pairs
from testing.processes import ROOT

pytestmark = pytest.mark.usefixtures("eager")

POSE_HEADER = "scene_id,im_id,obj_id,score,R,t,time"
ROTATION_90 = "0 -1 0 1 0 0 0 0 1"


def format_track_row(track_id, frame, x, y):
    return f"{frame},0,{track_id},CAR,{5000 + x},{y},0,4,2,1.5,0,1,0,0,0"


def create_log(initial_gap):
    """Return the lines of an Argoverse log of three cars.

    Two start `initial_gap` meters apart and converge by 1 cm per frame. The third has x = t², for t in half seconds.
    """
    lines = ["frame,time_s,track,category,x,y,z,length,width,height,yaw,qw,qx,qy,qz"]
    for frame in range(41):
        positions = (frame, 0), (frame, initial_gap - frame / 100), ((frame / 5) ** 2, 50)
        lines += [format_track_row(track_id, frame, x, y) for track_id, (x, y) in enumerate(positions)]
    return lines


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    words = [np.array([0, 0, 40, 0, 40, 10, 0, 10]) + 100 * i for i in range(8)]
    files = {
        "icdar2015/gt/gt_img_1.txt": [",".join(map(str, word)) + ",a, b" for word in words],
        "icdar2015/detections/res_img_1.txt": [",".join(map(str, np.roll(word + 1, 2))) for word in words],
        "dota_examples/labelTxt/P1.txt": ["imagesource:x", "gsd:1", "0 0 4 0 4 2 0 2 ship 0"],
        "kitti_tracking/label_02/0.txt": [f"0 0 {kind} 0 0 0 0 0 0 0 1.5 2 4 1 2 20 0" for kind in ("Car", "DontCare")],
        "kitti_tracking/tracker_output/0.txt": ["0 0 Car 0 0 0 0 0 0 0 1.5 2 4 2 2 20 0 0.9"],
        "lmo_poses/models_info.yml": ["1: {size_x: 10, size_y: 20, size_z: 30}"],
        "lmo_poses/ground_truth.csv": [POSE_HEADER, f"2,3,1,1,{ROTATION_90},0 0 900,1"],
        "lmo_poses/megapose_estimates.csv": [
            POSE_HEADER,
            *(f"2,3,1,{1 / x},{ROTATION_90},{x} 0 900,1" for x in (4, 50)),
        ],
        "argoverse2_tracks/a.csv": create_log(2.15),
        "argoverse2_tracks/b.csv": create_log(3),
    }
    for name, lines in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n\n".join(lines), "utf-8-sig", newline="\r\n")
    # A script imports the modules in its directory by their bare names.
    monkeypatch.setitem(sys.modules, "harness", harness)
    monkeypatch.setitem(sys.modules, "real_data", real_data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_example(data_directory, capsys, monkeypatch):
    """Return a function that runs a script's command line, and returns the means in its tables by row name."""

    def run_command(command):
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
        rows = {}
        for name, cells in re.findall(r"^\| (.+?) \|( [\d.].*)$", capsys.readouterr().out, re.MULTILINE):
            means = re.findall(r"(?<!±) ([\d.,]+)", cells)
            rows.setdefault(name, []).extend(float(mean.replace(",", "")) for mean in means)
        return rows

    return run_command


def test_readers_convert_dataset_conventions(run_example):
    run_example("export_pairs.py .")
    detections, ground_truth = read_pairs("kitti_tracking-pairs.csv", "box3d")
    assert ground_truth.tolist() == [pytest.approx([20, -1, -1.25, 4, 2, 1.5, -math.pi / 2])]
    assert detections[0, 1] == -2
    detections, _ = read_pairs("lmo_poses-pairs.csv", "cuboid")
    assert detections.tolist() == [pytest.approx([4, 0, 900, 10, 20, 30, 0.5**0.5, 0, 0, 0.5**0.5])]
    assert read_pairs("icdar2015-pairs.csv", "polygon")[1].shape == (8, 4, 2)


def test_order_invariant_losses_keep_quadrilateral_iou_high(run_example):
    rows = run_example("text_quadrilaterals.py icdar2015 --seeds 1 --steps 15")
    assert rows["L1"][0] < 0.6 < min(rows["MGIoU+"][0], rows["L1, best vertex order"][0])
    assert rows["L1, best vertex order"][1] > 0.9


def test_every_loss_improves_cuboid_iou(run_example):
    rows = run_example("cuboid_poses.py kitti_tracking --seeds 1 --steps 20")
    assert list(rows) == ["L1 on corners", "Chamfer on corners", "MGIoU", "Exact IoU"]
    for early_iou, final_iou, *_ in rows.values():
        assert final_iou > early_iou + 0.05


def test_only_distance_aware_losses_recover_a_disjoint_cuboid(run_example, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    Path("lmo_poses/models_info.yml").write_text("1: {size_x: 140, size_y: 140, size_z: 140}")
    rows = run_example("disjoint_cuboids.py lmo_poses --seeds 1 --steps 3")
    assert rows["iou"] == [0, 0, 0, 0]
    assert min(rows["diou"][-1], rows["mgiou"][-1]) > 0.02


def test_trajectory_baselines_match_closed_form(run_example):
    rows = run_example("trajectories.py . --seeds 2 --steps 1")
    assert rows["Ground truth"] == [2, 0, 0, 2]
    errors = [step * (step + 1) for step in range(1, 7)]  # of the accelerating car, which is one of three
    assert rows["Constant velocity"] == pytest.approx([2, np.mean(errors) / 3, errors[-1] / 3, 2], abs=0.01)
    assert len(rows) == 7


def test_depth_loss_reduces_predicted_collisions(data_directory):
    script = importlib.import_module("examples.trajectories")
    batch = script.collate_scenes(script.extract_scenes(next(real_data.read_argoverse_logs(data_directory))))

    def compute_trained_depth(collision_term):
        torch.manual_seed(0)
        pred = script.predict_boxes(script.train_network(batch, collision_term, 20), batch)
        return script.compute_collision_loss(pred, batch, "depth", "sum")

    assert compute_trained_depth(("depth", 10)) < compute_trained_depth(None) / 2


def test_latencies_are_median_milliseconds_after_warm_up(run_example, monkeypatch):
    microseconds_per_pair = [1000, 1, 2, 6]  # the first call is the warm-up

    class FakeTimer:
        def __init__(self, compute_gradient):
            (self.gradient,) = compute_gradient()
            assert self.gradient.isfinite().all()
            assert self.gradient.any()

        def repeat(self, repeat, number):
            assert (repeat, number) == (len(microseconds_per_pair), 1)
            return [len(self.gradient) * microseconds / 1e6 for microseconds in microseconds_per_pair]

    monkeypatch.setattr(timeit, "Timer", FakeTimer)
    rows = run_example("latencies.py dota_examples --seeds 1 --calls 3")
    # 2 µs for each of 256 and 65,536 pairs, fused and then eager.
    assert rows == {name: [0.512, 131, 0.512, 131] for name in ("L1", "KFIoU", "GWD", "KLD", "MGIoU")}


def test_missing_or_malformed_data_exits_with_cause(run_example):
    with pytest.raises(SystemExit, match="contains neither lmo_poses/models_info"):
        run_example("cuboid_poses.py icdar2015")
    Path("icdar2015/gt/gt_img_1.txt").write_text("\n1,2,3")
    with pytest.raises(SystemExit, match=r"gt_img_1\.txt, line 2 .* expected 8 finite numbers"):
        run_example("text_quadrilaterals.py .")
