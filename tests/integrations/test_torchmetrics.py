"""`MeanAveragePrecision`, against TorchMetrics' class of that name."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import distributed
from torch.testing import assert_close
from torchvision.ops import box_convert
from torchvision.tv_tensors import BoundingBoxes

import ioukit
from testing import tied_scenes
from testing.processes import run_doc_examples

torchmetrics = pytest.importorskip("torchmetrics")

from torchmetrics.detection import MeanAveragePrecision as OriginalMetric  # noqa: E402

from ioukit.integrations import MeanAveragePrecision  # noqa: E402

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.filterwarnings("ignore:Encountered more than")]

PREDICTION = {"boxes": torch.tensor([[0.0, 0, 40, 30]]), "scores": torch.tensor([0.9]), "labels": torch.tensor([1])}
TARGET = {"boxes": torch.tensor([[0.0, 0, 40, 40]]), "labels": torch.tensor([1])}
EMPTY_IMAGE = {"boxes": torch.tensor([]), "scores": torch.tensor([]), "labels": torch.tensor([], dtype=torch.int64)}


def make_images(seed, box_format="xyxy", **options):
    """Return float32 predictions and targets. A fifth of the areas are 0, which the original reads as unknown."""

    def convert_image(image):
        tensors = {
            key: torch.tensor(x, dtype=torch.float32 if x.dtype == float else torch.int64) for key, x in image.items()
        }
        return tensors | {"boxes": box_convert(tensors["boxes"], "xywh", box_format)}

    rng = np.random.default_rng(seed)
    predictions, targets = tied_scenes.make_coco_scenes(rng, **options)
    targets = tied_scenes.update_images(targets, lambda x, count: {"area": x["area"] * (rng.random(count) < 0.8)})
    return [*map(convert_image, predictions)], [*map(convert_image, targets)]


def compute_metric(metric, *batches):
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def split_batches(images, *boundaries):
    return [
        [side[start:end] for side in images] for start, end in zip((0, *boundaries), (*boundaries, None), strict=True)
    ]


def assert_same_results(actual, expected):
    """Also compares the keys' order, the shapes and the dtypes."""
    assert list(actual) == list(expected)
    assert_close(actual, expected, atol=1e-6, rtol=0)


ARGUMENTS = {
    "default": {},
    "xywh": {"box_format": "xywh", "class_metrics": True},
    "cxcywh": {"box_format": "cxcywh", "extended_summary": True, "iou_type": ("bbox",)},
    "micro": {"average": "micro", "class_metrics": True, "extended_summary": True},
    "thresholds": {"iou_thresholds": [0.75, 0.2, 0.6], "rec_thresholds": [0.1, 0.25, 1.0], "extended_summary": True},
    "limits": {"max_detection_thresholds": [100, 2, 5], "class_metrics": True, "extended_summary": True},
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_results_match_the_original(arguments, seed):
    images = make_images(seed, arguments.get("box_format", "xyxy"))
    expected = compute_metric(OriginalMetric(**arguments), images)
    assert 0 < expected["map"] < 1
    assert_same_results(compute_metric(MeanAveragePrecision(**arguments), *split_batches(images, 3, 3)), expected)


def test_more_than_100_detections_give_a_warning_and_are_limited():
    images = make_images(4, image_count=1, object_counts=(350, 350))
    with pytest.warns(UserWarning, match="more than 100 detections"):
        actual = compute_metric(MeanAveragePrecision(), images)
    assert_same_results(actual, compute_metric(OriginalMetric(), images))


def test_map_uses_the_largest_limit_where_the_original_gives_minus_one():
    images, arguments = make_images(0), {"max_detection_thresholds": [1, 2, 4], "extended_summary": True}
    expected = compute_metric(OriginalMetric(**arguments), images)
    assert expected["map"] == -1
    precision = expected["precision"][..., 0, -1]
    expected["map"] = precision[precision > -1].mean().float()
    assert_same_results(compute_metric(MeanAveragePrecision(**arguments), images), expected)


@pytest.mark.parametrize("prediction", [PREDICTION, EMPTY_IMAGE], ids=["detection", "no detection"])
@pytest.mark.parametrize("target", [TARGET, EMPTY_IMAGE], ids=["object", "no object"])
def test_single_image_matches_the_original(prediction, target):
    batch, arguments = ([prediction], [target]), {"class_metrics": True, "extended_summary": True}
    expected = compute_metric(OriginalMetric(**arguments), batch)
    assert_same_results(compute_metric(MeanAveragePrecision(**arguments), batch), expected)


def test_forward_returns_the_batch_result_and_accumulates_until_reset():
    metric, original = MeanAveragePrecision(), OriginalMetric()
    for seed in range(2):
        for batch in split_batches(make_images(seed), 4):
            assert_same_results(metric(*batch), original(*batch))
        assert_same_results(metric.compute(), original.compute())
        metric.reset()
        original.reset()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute()["map"] == -1


def test_collection_members_share_their_state_but_not_their_settings():
    settings = {"default": {}, "micro": {"average": "micro", "iou_thresholds": [0.3]}, "xywh": {"box_format": "xywh"}}
    actual, expected = (
        compute_metric(
            torchmetrics.MetricCollection({name: metric_type(**x) for name, x in settings.items()}, prefix="val_"),
            *split_batches(make_images(0), 2, 5),
        )
        for metric_type in (MeanAveragePrecision, OriginalMetric)
    )
    assert_same_results(actual, expected)


def restore_state_dict(metric):
    restored = MeanAveragePrecision()
    for x in metric, restored:
        x.persistent(True)
    restored.load_state_dict(metric.state_dict())
    return restored


@pytest.mark.parametrize(
    "transfer",
    [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, lambda x: x.to(torch.bfloat16), restore_state_dict],
    ids=["pickle", "deepcopy", "bfloat16", "state_dict"],
)
def test_state_survives(transfer):
    images, metric = make_images(1), MeanAveragePrecision()
    first_batch, second_batch = split_batches(images, 4)
    metric.update(*first_batch)
    assert_same_results(compute_metric(transfer(metric), second_batch), compute_metric(OriginalMetric(), images))


def test_update_copies_its_input_and_reads_only_the_original_keys():
    prediction = PREDICTION | {"boxes": PREDICTION["boxes"].bfloat16().requires_grad_()}
    target = copy.deepcopy(TARGET) | {"image_id": 7, "difficult": torch.tensor([True]), "masks": None}
    metric = MeanAveragePrecision()
    metric.update([prediction] * 2, [target] * 2)
    target["boxes"].zero_()
    assert metric.compute()["map"] == pytest.approx(0.6)


def _compute_on_rank(rank, store, expected):
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    for boundary in 3, 0:
        metric = MeanAveragePrecision(class_metrics=True)
        for prediction, target in zip(*split_batches(make_images(2), boundary)[rank], strict=True):
            metric.update([prediction], [target])
        assert_same_results(metric.compute(), expected)
        assert metric.compute_evaluation().metrics["map"] == pytest.approx(expected["map"].item())
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_may_have_different_image_counts_or_none(tmp_path):
    """The ranks are forked, since importing TorchMetrics in each would take most of the time."""
    expected = compute_metric(OriginalMetric(class_metrics=True), make_images(2))
    torch.multiprocessing.start_processes(_compute_on_rank, (str(tmp_path / "store"), expected), 2, start_method="fork")


@pytest.mark.parametrize("fmt", ["cxcywh_rad", "polygon", "corners3d"])
def test_other_formats_match_the_original_on_the_same_boxes(fmt):
    def convert_image(image):
        boxes = ioukit.convert(image["boxes"].double(), "xyxy", "cxcywh_rad")
        if fmt != "corners3d":
            return image | {"boxes": ioukit.convert(boxes, "cxcywh_rad", fmt)}
        x, y, width, height, angle = boxes.T
        return image | {
            "boxes": ioukit.convert(torch.stack([x, y, x * 0, width, height, x * 0 + 1, angle], 1), "box3d", fmt)
        }

    images = [[{key: x for key, x in image.items() if key != "area"} for image in side] for side in make_images(0)]
    expected = compute_metric(OriginalMetric(), images)
    if fmt == "corners3d":
        expected |= {name: torch.tensor(-1.0) for name in expected if name.endswith(("small", "medium", "large"))}
    actual = compute_metric(MeanAveragePrecision(fmt=fmt), [[*map(convert_image, side)] for side in images])
    assert_same_results(actual, expected)


def test_documented_examples_pass_their_assertions():
    assert run_doc_examples("docs/frameworks/torchmetrics.md")["metric"].fmt == "cxcywh_rad"


def test_plot_shows_each_metric():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    metric = MeanAveragePrecision()
    figure, axes = metric.plot(metric([PREDICTION], [TARGET]))
    assert "map_50" in axes.get_legend_handles_labels()[1]
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"iou_type": "segm"}, "masks need TorchMetrics' own class"),
        ({"iou_type": ("bbox", "segm")}, "iou_type must be"),
        ({"box_format": "cxcywh_rad"}, "pass any other format as fmt"),
        ({"box_format": "xywh", "fmt": "polygon"}, "either box_format or fmt"),
        ({"fmt": "xywh"}, "ambiguous"),
        ({"fmt": "polygon", "extended_summary": True}, "needs axis-aligned boxes"),
        ({"iou_thresholds": 0.5}, "must be a list"),
        ({"iou_thresholds": [50]}, "iou_thresholds must be"),
        ({"iou_thresholds": [0.5, 0.5]}, "must be distinct"),
        ({"rec_thresholds": [2]}, "from 0 to 1"),
        ({"max_detection_thresholds": [100]}, "three positive integers"),
        ({"max_detection_thresholds": [0, 1, 2]}, "three positive integers"),
        ({"average": "weighted"}, "average must be"),
        ({"class_metrics": "yes"}, "class_metrics must be"),
        ({"backend": "numba"}, "backend must be"),
        ({"max_detections": 5}, "Unexpected keyword"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        MeanAveragePrecision(**arguments)


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (PREDICTION, "one dict per image"),
        ([PREDICTION] * 2, "2 images and targets for 1"),
        ([TARGET], r"preds\[0\]\['scores'\] must be a tensor"),
        ([PREDICTION | {"labels": [1]}], r"preds\[0\]\['labels'\] must be a tensor"),
        ([PREDICTION | {"scores": torch.ones(2)}], "there are 1 boxes"),
        ([PREDICTION | {"boxes": torch.full((1, 4), torch.nan)}], "not finite"),
        ([PREDICTION | {"boxes": BoundingBoxes([[0, 0, 9, 9]], format="XYWH", canvas_size=(9, 9))}], "XYWH|ltwh"),
    ],
)
def test_invalid_batch_is_rejected_and_adds_nothing(predictions, message):
    metric = MeanAveragePrecision()
    with pytest.raises(ValueError, match=message):
        metric.update(predictions, [TARGET])
    assert compute_metric(metric, ([PREDICTION], [TARGET]))["map"] == pytest.approx(0.6)
