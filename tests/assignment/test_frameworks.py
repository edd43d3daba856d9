"""Each assigner equals the class that it replaces, on scenes whose ties both resolve alike."""

from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.fixtures.assignment_scenes import make_scene, run_assigner
from testing.fixtures.framework_assigners import FRAMEWORK_ASSIGNERS, import_mmdet_assigners
from testing.fixtures.ultralytics_models import import_ultralytics_offline

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize("name", FRAMEWORK_ASSIGNERS)
def test_assignment_equals_the_frameworks(name, ultralytics_directory):
    package, prepare_calls = FRAMEWORK_ASSIGNERS[name]
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    scene = make_scene(3, 20, 320, (5, 300))
    if name == "SimOTAAssigner":  # in float32, its penalty rounds costs into ties
        scene.class_scores = scene.class_scores.double()
    with import_ultralytics_offline(ultralytics_directory) if package == "ultralytics" else nullcontext():
        (indices, weights), (expected_indices, expected_weights) = (call() for call in prepare_calls(scene))
    assert (indices >= 0).sum() > 10
    assert_close(indices, expected_indices)
    assert_close(weights, expected_weights, atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["max_iou", "atss"])
def test_anchor_mask_equals_mmdetections_ignore_boxes(name):
    pytest.importorskip("mmdet")
    from mmengine.structures import InstanceData

    assigners, scene = import_mmdet_assigners(), make_scene(1, 12)
    ignore_boxes = torch.tensor([[0.0, 0, 60, 70], [90, 90, 128, 128]])
    if name == "max_iou":
        assigner, levels, options = (
            assigners.MaxIoUAssigner(0.5, 0.4, ignore_iof_thr=0.5),
            [],
            {"low_quality": "target"},
        )
    else:
        assigner, levels, options = assigners.ATSSAssigner(9, ignore_iof_thr=0.5), [scene.level_sizes], {"margin": 0.01}
    targets = InstanceData(bboxes=scene.targets[0], labels=scene.labels[0])
    expected = assigner.assign(InstanceData(priors=scene.anchors), *levels, targets, InstanceData(bboxes=ignore_boxes))
    anchor_mask = ioukit.best_match(scene.anchors, ignore_boxes, "iof")[0].values <= 0.5
    indices = run_assigner(name, scene, anchor_mask=anchor_mask, **options).indices[0]
    assert (indices == -2).sum() > 30
    assert_close(indices + 1, expected.gt_inds)
