"""The migration guide's sections on evaluation, post-processing and merging libraries. `test_docs` has the others."""

import pytest
import torch

from testing.fixtures import detectron2_ops
from testing.fixtures.doc_pages import assert_calls_are_equal

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize(
    ("heading", "module_name"),
    [
        ("TorchMetrics", "torchmetrics.functional.detection"),
        ("pycocotools", "pycocotools.mask"),
        ("ensemble-boxes", "ensemble_boxes"),
    ],
)
def test_equivalent_calls_match_the_library(heading, module_name):
    assert_calls_are_equal(heading, pytest.importorskip(module_name))


def test_detectron2_calls_match_their_definitions():
    assert_calls_are_equal("Detectron2", detectron2_ops, 14)


def test_supervision_calls_match_the_library():
    supervision = pytest.importorskip("supervision")

    def make_variables(a, scores, labels, **_):
        boxes = a.flatten(1)[:, :4].numpy()  # the row of quadrilaterals does not use them
        return {"detections": supervision.Detections(boxes, confidence=scores.numpy(), class_id=labels.numpy())}

    assert_calls_are_equal("supervision", supervision, make_variables=make_variables)


def test_sahi_calls_match_the_library():
    combine = pytest.importorskip("sahi.postprocess.combine")
    pytest.importorskip("sahi.postprocess.backends").set_postprocess_backend("numpy")  # its default would compile

    def make_variables(a, scores, labels, **_):
        return {"rows": torch.column_stack([a, scores, labels]).numpy()}

    assert_calls_are_equal("SAHI", combine, make_variables=make_variables)
