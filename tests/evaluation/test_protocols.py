"""Each protocol against its reference tool, overall and per class. A test skips if its tool is not installed."""

from importlib.util import find_spec

import numpy as np
import pytest

from ioukit import evaluate_detections
from testing import tied_scenes
from testing.references import exact3d
from testing.references.protocols.coco import evaluate_with_pycocotools
from testing.references.protocols.dota import evaluate_with_dotadevkit
from testing.references.protocols.icdar import evaluate_with_mmeval
from testing.references.protocols.lvis import prepare_lvis
from testing.references.protocols.omni3d import compute_cuboid_iou, evaluate_omni3d
from testing.references.protocols.tide import analyze_with_tidecv
from testing.references.protocols.voc import evaluate_with_mmdet

pytestmark = pytest.mark.usefixtures("eager")

SEED_COUNT = 5


@pytest.fixture(params=range(SEED_COUNT))
def rng(request):
    return np.random.default_rng(request.param)


def require_packages(*names):
    """Unlike `pytest.importorskip`, this imports nothing: several tools load only through their adapter."""
    return pytest.mark.skipif(not all(map(find_spec, names)), reason=f"needs {', '.join(names)}")


def assert_matches_reference(evaluation, reference):
    pairs = reference.list_pairs(evaluation)
    actual, expected = ({key: pair[side] for key, pair in pairs.items()} for side in range(2))
    assert any(0 < value < 1 for value in expected.values()), "the scene must have both matches and errors"
    assert actual == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_coco_matches_pycocotools(rng):
    scenes = tied_scenes.make_coco_scenes(rng)
    assert_matches_reference(evaluate_detections(*scenes, fmt="ltwh"), evaluate_with_pycocotools(*scenes))


def test_coco_with_custom_settings_matches_pycocotools(rng):
    scenes, thresholds = tied_scenes.make_coco_scenes(rng, object_counts=(1, 25)), [0.1, 0.25, 0.5, 0.8, 1]
    settings = {"iou_thresholds": thresholds, "recall_points": 11, "max_detections": 12, "sizes": (2048, 4096)}
    reference = evaluate_with_pycocotools(
        *scenes,
        iouThrs=np.array(thresholds),
        recThrs=np.linspace(0, 1, 11),
        maxDets=[1, 10, 12],
        areaRng=[[0, 1e10], [0, 2048], [2048, 4096], [4096, 1e10]],
    )
    assert_matches_reference(evaluate_detections(*scenes, fmt="ltwh", **settings), reference)


def test_coco_keeps_100_detections_per_image_and_class():
    scenes = tied_scenes.make_coco_scenes(np.random.default_rng(4), image_count=1, object_counts=(350, 350))
    assert (scenes[0][0]["labels"] == 1).sum() > 100
    assert_matches_reference(evaluate_detections(*scenes, fmt="ltwh"), evaluate_with_pycocotools(*scenes))


@require_packages("lvis")
@pytest.mark.parametrize("options", [{}, {"max_detections": 7}], ids=["default", "limited"])
def test_lvis_matches_the_lvis_package(rng, options):
    scenes, options = tied_scenes.make_lvis_scenes(rng), options | {"frequencies": tied_scenes.FREQUENCIES}
    evaluation = evaluate_detections(*scenes, protocol="lvis", fmt="ltwh", **options)
    assert_matches_reference(evaluation, prepare_lvis(*scenes, **options)())


@require_packages("lvis")
def test_lvis_keeps_300_detections_per_image():
    scenes = tied_scenes.make_lvis_scenes(np.random.default_rng(4), image_count=1, object_counts=(350, 350))
    assert len(scenes[0][0]["labels"]) > 300
    evaluation = evaluate_detections(*scenes, protocol="lvis", fmt="ltwh", frequencies=tied_scenes.FREQUENCIES)
    assert_matches_reference(evaluation, prepare_lvis(*scenes, tied_scenes.FREQUENCIES)())


@require_packages("mmdet", "mmengine")
@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
@pytest.mark.parametrize(("iou_threshold", "inclusive_pixels"), [(0.5, True), (0.75, False)])
def test_voc_matches_mmdetection(rng, protocol, iou_threshold, inclusive_pixels):
    predictions, targets = tied_scenes.map_boxes(tied_scenes.make_grid_scenes(rng), tied_scenes.convert_to_xyxy)
    # The difficult objects come last, where the port puts them. The DOTA tests cover the other orders.
    targets = tied_scenes.update_images(targets, lambda _, count: {"difficult": np.sort(rng.random(count) < 0.2)})
    options = {"protocol": protocol, "inclusive_pixels": inclusive_pixels}
    evaluation = evaluate_detections(predictions, targets, iou_thresholds=iou_threshold, **options)
    reference = evaluate_with_mmdet(predictions, targets, iou_threshold=iou_threshold, **options)
    assert_matches_reference(evaluation, reference)


@pytest.mark.parametrize(("difficult", "expected"), [([True, False], 0), ([False, True], 1)])
def test_voc_takes_the_first_of_tied_objects_even_if_difficult(difficult, expected):
    """The devkit's `VOCevaldet.m` replaces the best object only if another's IoU is greater."""
    box = [1, 1, 10, 10]
    predictions = [{"boxes": [box], "labels": [0], "scores": [1]}]
    targets = [{"boxes": [box, box], "labels": [0, 0], "difficult": difficult}]
    assert evaluate_detections(predictions, targets, protocol="voc12").metrics["map"] == expected


@require_packages("dotadevkit", "shapely")
@pytest.mark.parametrize("is_jittered", [False, True])
def test_dota_matches_dotadevkit(rng, is_jittered):
    scenes = tied_scenes.make_polygon_scenes(rng, "difficult", is_jittered)
    evaluation = evaluate_detections(*scenes, protocol="dota", fmt="polygon")
    assert_matches_reference(evaluation, evaluate_with_dotadevkit(*scenes))


@require_packages("dotadevkit", "shapely")
def test_dota_with_custom_settings_matches_dotadevkit(rng):
    scenes = tied_scenes.make_polygon_scenes(rng, "difficult", is_jittered=False)
    evaluation = evaluate_detections(*scenes, protocol="dota", fmt="polygon", iou_thresholds=0.75, recall_points=np.inf)
    assert_matches_reference(evaluation, evaluate_with_dotadevkit(*scenes, 0.75, use_11_points=False))


@require_packages("mmdet3d", "shapely")
@pytest.mark.parametrize("is_rotated", [False, True])
def test_kitti_matches_mmdet3d(rng, is_rotated):
    from testing.references.protocols.kitti import prepare_mmdet3d

    scenes = tied_scenes.make_kitti_scenes(rng, is_rotated)
    assert_matches_reference(evaluate_detections(*scenes, protocol="kitti", fmt="box3d"), prepare_mmdet3d(*scenes)())


@require_packages("mmdet3d", "shapely")
@pytest.mark.parametrize("recall_points", [11, 40])
def test_kitti_with_more_matches_than_recall_points_matches_mmdet3d(recall_points):
    from testing.references.protocols.kitti import prepare_mmdet3d

    scenes = tied_scenes.make_kitti_scenes(np.random.default_rng(recall_points), is_rotated=False, image_count=120)
    options = {"classes": ["Car"], "iou_thresholds": 0.5, "recall_points": recall_points}
    evaluation = evaluate_detections(*scenes, protocol="kitti", fmt="box3d", **options)
    assert evaluation.object_counts["Car"] > 60
    assert_matches_reference(evaluation, prepare_mmdet3d(*scenes, {"Car": 0.5}, recall_points)())


@pytest.mark.parametrize(("is_rotated", "proximity"), [(False, False), (True, False), (False, True)])
def test_omni3d_matches_its_rules_on_pycocotools(rng, is_rotated, proximity):
    scenes = tied_scenes.make_omni3d_scenes(rng, is_rotated, object_counts=(1, 8))
    evaluation = evaluate_detections(*scenes, protocol="omni3d", fmt="corners3d", proximity=proximity)
    assert_matches_reference(evaluation, evaluate_omni3d(*scenes, proximity))


def test_omni3d_reference_iou_is_exact():
    predictions, targets = tied_scenes.make_omni3d_scenes(np.random.default_rng(0), is_rotated=True)
    pairs = [(box, targets[0]["boxes"][0]) for box in predictions[0]["boxes"][:5]]
    expected = [exact3d.iou(*pair, "corners3d") for pair in pairs]
    assert any(expected)
    assert [compute_cuboid_iou(*pair) for pair in pairs] == pytest.approx(expected, abs=1e-8)


@require_packages("mmeval", "shapely", "cv2")
@pytest.mark.parametrize("is_jittered", [False, True])
def test_icdar2015_matches_mmeval(rng, is_jittered):
    scenes = tied_scenes.make_polygon_scenes(rng, "ignore", is_jittered)
    evaluation = evaluate_detections(*scenes, protocol="icdar2015", fmt="polygon")
    assert_matches_reference(evaluation, evaluate_with_mmeval(*scenes))


@require_packages("tidecv", "cv2", "matplotlib")
def test_error_breakdown_matches_tidecv(rng):
    """The scenes avoid what tidecv treats differently from COCO: ties, crowds, and classes without objects."""
    scenes = tied_scenes.make_grid_scenes(rng, image_count=16, object_counts=(1, 6))
    predictions, targets = tied_scenes.map_boxes(scenes, lambda boxes: boxes + rng.uniform(0, 0.3, boxes.shape))
    predictions = tied_scenes.update_images(
        predictions,
        lambda x, count: {"scores": rng.random(count), "labels": np.where(x["labels"] > 3, 1, x["labels"])},
    )
    expected_gains, expected_counts = analyze_with_tidecv(predictions, targets)
    assert sum(count > 0 for count in expected_counts.values()) >= 5
    breakdown = evaluate_detections(
        predictions, targets, fmt="ltwh", recall_points=np.arange(101) / 100
    ).analyze_errors()
    assert breakdown.counts == expected_counts
    assert breakdown.map_gains == pytest.approx(expected_gains, abs=1e-6)
