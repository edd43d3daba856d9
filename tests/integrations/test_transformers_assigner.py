"""`use_assigner` on the DETR family of transformers."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ioukit.integrations import hungarian, use_assigner
from testing.fixtures.adapter_checks import Detector
from testing.fixtures.assigner_checks import AssignerChecks, assert_same_training

transformers = pytest.importorskip("transformers")

from transformers.loss import loss_deformable_detr, loss_for_object_detection, loss_rt_detr  # noqa: E402

from ioukit.integrations.transformers.matcher import match_layers  # noqa: E402
from testing.fixtures.detr_models import make_batch, make_detector  # noqa: E402

pytestmark = pytest.mark.usefixtures("eager")

MATCHERS = [
    loss_for_object_detection.HungarianMatcher(1, 5, 2),
    loss_deformable_detr.DeformableDetrHungarianMatcher(2, 5, 2),
    loss_rt_detr.RTDetrHungarianMatcher(transformers.RTDetrConfig(matcher_alpha=0.6, matcher_gamma=1.5)),
    loss_rt_detr.RTDetrHungarianMatcher(transformers.RTDetrConfig(use_focal_loss=False)),
]


def run_forward(model, object_counts):
    return model(**make_batch(*object_counts)).loss_dict


def make_fixture(name):
    return Detector(partial(make_detector, name), run_forward, ())


class TestDetr(AssignerChecks):
    @pytest.fixture
    def detector(self):
        def build_model():
            model = make_detector("Yolos", query_count=30)
            model.config.update({"class_cost": 0, "bbox_cost": 0})  # so that the kind decides
            model.vit.embeddings.detection_tokens.data.normal_()
            for layer in model.bbox_predictor.layers:
                torch.nn.init.kaiming_normal_(layer.weight)
            return model

        return Detector(build_model, lambda model, counts: run_forward(model, [3 * x for x in counts]), ())


@pytest.mark.parametrize(
    "name", ["Detr", "ConditionalDetr", "DabDetr", "DeformableDetr", "TableTransformer", "RTDetr", "RTDetrV2", "DFine"]
)
def test_training_gives_the_original_losses_and_gradients(name):
    assert_same_training(make_fixture(name), make_detector(name))


@given(st.integers(0, 2**32), st.sampled_from(MATCHERS), st.lists(st.integers(0, 9), min_size=1, max_size=3))
def test_matches_equal_the_original_matcher(seed, matcher, object_counts):
    """There are 6 queries, so some images have more targets than queries."""
    torch.manual_seed(seed)
    shape = len(object_counts), 6
    layers = [{"logits": 3 * torch.randn(*shape, 4), "pred_boxes": torch.rand(*shape, 4)} for _ in range(2)]
    targets = make_batch(*object_counts, image_size=1)["labels"]
    actual = match_layers(matcher, {"kind": "giou", "fmt": "cxcywh"}, layers, targets)
    assert_close(actual, [matcher(layer, targets) for layer in layers])


def test_all_layers_are_matched_in_one_call(monkeypatch):
    model = use_assigner(make_detector("RTDetr", layer_count=3))
    monkeypatch.setattr(loss_rt_detr, "linear_sum_assignment", None)
    with mock.patch.object(hungarian, "optimal_match", wraps=hungarian.optimal_match) as spy:
        run_forward(model, (3, 2))
    assert [call.args[0].shape for call in spy.call_args_list] == [(4, 2, 10, 4)]  # with the encoder's output


def test_overflowing_logits_give_a_nan_loss_and_no_error():
    model = use_assigner(make_detector("Detr"))
    model.class_labels_classifier.bias.data[0] = torch.inf
    assert run_forward(model, (3, 2))["loss_ce"].isnan()


def test_version_with_another_cost_raises(monkeypatch):
    model = make_detector("Yolos")
    function = model.loss_function
    monkeypatch.setattr(loss_for_object_detection, "generalized_box_iou", torch.cdist)
    with pytest.raises(RuntimeError, match="does not reproduce this HungarianMatcher"):
        use_assigner(model)
    assert model.loss_function is function
