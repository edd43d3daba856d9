"""`use_loss` on the DETR family of transformers."""

import copy
import json
import pickle
import re
import warnings

import pytest
import torch

import ioukit
from ioukit.integrations import restore_loss, use_loss
from testing.processes import run_python

transformers = pytest.importorskip("transformers")

from transformers.loss import loss_for_object_detection as upstream  # noqa: E402

from testing.fixtures.detr_models import DENOISING_MODELS, make_batch, make_detector  # noqa: E402

pytestmark = pytest.mark.usefixtures("eager")

MODEL_PREFIXES = "Detr", "ConditionalDetr", "DabDetr", "DeformableDetr", "TableTransformer", "Yolos", *DENOISING_MODELS
MODEL_NAMES = "Detr", "DeformableDetr", "RTDetr", "DFine"  # one model per loss function of transformers


def run_forward(model, object_counts=(3, 0, 2)):
    torch.manual_seed(0)  # the denoising queries are random
    return model(**make_batch(*object_counts))


def compute_terms(model, object_counts=(3, 0, 2)):
    return {name: term.item() for name, term in run_forward(model, object_counts).loss_dict.items()}


def compute_gradient(model, object_counts=(3, 0, 2)):
    model.zero_grad()
    run_forward(model, object_counts).loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def find_changed_terms(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if after[name] != pytest.approx(before[name], rel=1e-5)}


def get_running_mean(model):
    return model.loss_function.box_loss.criterion.running_mean.item()


@pytest.mark.parametrize("matcher", [None, "giou"])
@pytest.mark.parametrize("name", MODEL_PREFIXES)
def test_giou_matches_original_loss_and_gradients(name, matcher):
    model = make_detector(name)
    expected_terms, expected_gradient = compute_terms(model), compute_gradient(model)
    use_loss(model, "giou", matcher=matcher)
    assert not find_changed_terms(expected_terms, compute_terms(model))
    assert (compute_gradient(model) - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_compiled_backend_matches_original_loss():
    model = make_detector("RTDetr")
    original = compute_terms(model)
    with ioukit.backend("numba"):
        assert not find_changed_terms(original, compute_terms(use_loss(model, "giou", matcher="giou")))


@pytest.mark.parametrize("name", MODEL_PREFIXES)
def test_another_kind_changes_exactly_the_iou_terms(name):
    model = make_detector(name)
    original = compute_terms(model)
    iou_term_names = {term for term in original if "giou" in term}
    assert len(iou_term_names) == (1 if name == "Yolos" else 5 if name in DENOISING_MODELS else 2)
    assert find_changed_terms(original, compute_terms(use_loss(model, "n-ciou"))) == iou_term_names


def test_iou_term_is_gain_times_sum_over_object_count():
    model = use_loss(make_detector("Detr"), "n-ciou", gain=3, n=5)
    outputs, labels = run_forward(model), make_batch(3, 0, 2)["labels"]
    matches = upstream.HungarianMatcher(1, 5, 2)(outputs, labels)
    total = sum(
        ioukit.iou_loss(pred[queries], target["boxes"][indices], "n-ciou", fmt="cxcywh", reduction="sum", n=5)
        for pred, target, (queries, indices) in zip(outputs.pred_boxes, labels, matches, strict=True)
    )
    assert outputs.loss_dict["loss_giou"].item() == pytest.approx(3 * total.item() / 5)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_training_reduces_box_loss(name):
    model = use_loss(make_detector(name), "n-ciou", matcher="n-iou")
    # Train only the box heads, since other weights would change which queries RT-DETR selects.
    optimizer, losses = torch.optim.Adam([x for key, x in model.named_parameters() if "bbox" in key], 1e-2), []
    for _ in range(12):
        terms = run_forward(model, (1, 0)).loss_dict
        loss = sum(term for key, term in terms.items() if "giou" in key)  # excludes the L1 terms
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize(
    ("arguments", "expected_query"),
    [({}, 0), ({"matcher": "iof"}, 1), ({"matcher": "tversky", "matcher_options": {"alpha": 1, "beta": 0}}, 1)],
    ids=["default", "iof", "tversky"],
)
def test_matcher_argument_selects_the_matched_query(name, arguments, expected_query):
    """The first query has the higher IoU with the ground truth, and the second lies entirely inside it."""
    model = use_loss(make_detector(name), "iou", **arguments)
    model.config.update({"auxiliary_loss": False, "bbox_cost": 0, "matcher_bbox_cost": 0.0})
    pred = torch.tensor([[[0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.1, 0.1]]], requires_grad=True)
    labels = [{"class_labels": torch.tensor([0]), "boxes": torch.tensor([[0.5, 0.5, 0.4, 0.4]])}]
    logits = torch.zeros(1, 2, 4 if name == "Detr" else 3)
    model.loss_function(logits, labels, "cpu", pred, model.config)[0].backward()
    assert pred.grad[0].any(1).nonzero().flatten().tolist() == [expected_query]


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("kind", ["n-ciou", "focal-eiou", "wiou-v3"])
def test_batch_without_objects_matches_original_loss(name, kind):
    model = make_detector(name)
    original = compute_terms(model, (0, 0))
    use_loss(model, kind, matcher="n-iou")
    assert not find_changed_terms(original, compute_terms(model, (0, 0)))
    assert compute_gradient(model, (0, 0)).isfinite().all()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_autocast_matches_original_loss(name):
    model = make_detector(name)
    with torch.autocast("cpu", torch.bfloat16):
        original = run_forward(model).loss
        outputs = run_forward(use_loss(model, "giou", matcher="giou"))
    outputs.loss.backward()
    assert outputs.loss_dict["loss_giou"].dtype == torch.float32
    assert outputs.loss.item() == pytest.approx(original.item(), rel=0.02)
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)


def test_running_mean_updates_once_per_training_step_from_the_last_layer():
    model = make_detector("RTDetr")
    last_layer_loss = compute_terms(use_loss(model, "iou"))["loss_giou"] / model.config.weight_loss_giou
    use_loss(model, "wiou-v3", momentum=0.5)
    run_forward(model)
    run_forward(model.eval())
    assert get_running_mean(model) == pytest.approx((1 + last_layer_loss) / 2)


@pytest.mark.slow
def test_ranks_share_running_mean_when_one_skips_denoising(tmp_path):
    run_python(f"""
        import datetime, torch, ioukit
        from torch import distributed
        from ioukit.integrations import use_loss
        from testing.fixtures.detr_models import make_batch, make_detector

        def run_rank(rank):
            store = {(tmp_path / "store").as_uri()!r}
            distributed.init_process_group("gloo", store, datetime.timedelta(seconds=60), 2, rank)
            wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            use_loss(wrapped, "wiou-v3", momentum=0.5)
            for counts_by_rank in (3, 0), (1, 2):
                with ioukit.backend("eager"):
                    wrapped(**make_batch(counts_by_rank[rank], 0)).loss.backward()
            torch.save(model.loss_function.box_loss.criterion.running_mean, f"{tmp_path}/{{rank}}.pt")
            distributed.destroy_process_group()

        torch.set_num_threads(1)
        model = make_detector("RTDetr")
        torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")  # spawn would import again
    """)
    assert torch.load(tmp_path / "0.pt") == torch.load(tmp_path / "1.pt") < 1


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_use_loss_and_restore_loss_affect_only_one_model(name):
    model = make_detector(name)
    other, function, original = copy.deepcopy(model), model.loss_function, compute_terms(model)
    assert find_changed_terms(original, compute_terms(use_loss(model, "siou", gain=2, matcher="iof")))
    assert compute_terms(other) == original
    assert not find_changed_terms(original, compute_terms(use_loss(model, "giou")))
    assert restore_loss(model).loss_function is restore_loss(other).loss_function is function


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_copy_has_independent_loss_state_and_mode(copy_model):
    model = use_loss(make_detector("Detr"), "wiou-v3", momentum=0.5, matcher="n-iou")
    clone = copy_model(model.eval()).train()
    clone_terms = compute_terms(clone)
    assert get_running_mean(clone) < get_running_mean(model) == 1
    assert clone_terms == compute_terms(model.train())


def test_compiled_model_uses_a_replaced_loss():
    model = make_detector("Yolos", layer_count=1)
    original = compute_terms(model)
    compiled = torch.compile(model, backend="eager")
    assert not find_changed_terms(original, compute_terms(use_loss(compiled, "giou")))
    assert find_changed_terms(original, compute_terms(use_loss(compiled, "n-ciou"))) == {"loss_giou"}


def save_and_read_record(model, output_directory):
    model.save_pretrained(output_directory)
    return json.loads((output_directory / "config.json").read_text()).get("ioukit_loss")


def test_saved_config_restores_the_running_mean(tmp_path):
    model = use_loss(make_detector("Detr"), "wiou-v3", momentum=0.5)
    run_forward(model)
    assert save_and_read_record(model, tmp_path)["arguments"] == {"kind": "wiou-v3", "gain": 1, "momentum": 0.5}
    loaded = type(model).from_pretrained(tmp_path)
    with warnings.catch_warnings(action="error"):
        use_loss(loaded, "wiou-v3", momentum=0.5)
    assert get_running_mean(loaded) == get_running_mean(model) < 1


def test_saved_config_of_another_loss_warns_and_is_replaced(tmp_path):
    model = use_loss(make_detector("Detr"), "mpdiou", image_size=(1, 1))
    model.save_pretrained(tmp_path / "first")
    same, other = (type(model).from_pretrained(tmp_path / "first") for _ in range(2))
    with warnings.catch_warnings(action="error"):
        use_loss(same, "mpdiou", image_size=(1, 1))
    with pytest.warns(UserWarning, match="kind='mpdiou'.*use_loss"):
        use_loss(other, "ciou")
    assert save_and_read_record(copy.deepcopy(other), tmp_path / "second")["arguments"]["kind"] == "ciou"


def test_original_loss_saves_no_record(tmp_path):
    model = use_loss(make_detector("Detr"), "ciou")
    model.save_pretrained(tmp_path / "first")
    same_config, loaded = type(model)(model.config), type(model).from_pretrained(tmp_path / "first")
    assert save_and_read_record(same_config, tmp_path / "second") is None
    assert save_and_read_record(restore_loss(loaded), tmp_path / "second") is None
    assert save_and_read_record(restore_loss(model), tmp_path / "second") is None


def make_trainer(model, output_directory, **settings):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=2, use_cpu=True, report_to="none", **settings
    )
    return transformers.Trainer(model, arguments, train_dataset=[{}], data_collator=lambda _: make_batch(3, 0, 2))


def test_trainer_resumes_only_with_the_recorded_loss(tmp_path):
    model = use_loss(make_detector("Yolos"), "wiou-v3", momentum=0.5)
    resumed = copy.deepcopy(model)
    make_trainer(model, tmp_path, save_steps=1).train()
    make_trainer(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert get_running_mean(resumed) == pytest.approx(get_running_mean(model))
    with pytest.raises(ValueError, match=r"kind='wiou-v3'.*use_loss"):
        make_trainer(use_loss(resumed, "ciou"), tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_trainer_checkpoint_loads_without_ioukit(tmp_path):
    model = use_loss(make_detector("Detr"), "wiou-v3", momentum=0.5)
    make_trainer(model, tmp_path).train()
    assert get_running_mean(model) < 1
    torch.save(restore_loss(model).eval(), tmp_path / "model.pt")
    process = run_python(f"""
        import sys
        sys.modules["ioukit"] = None
        import torch, transformers
        from testing.fixtures.detr_models import make_batch
        saved, loading_info = transformers.DetrForObjectDetection.from_pretrained(
            {str(tmp_path / "checkpoint-2")!r}, output_loading_info=True
        )
        assert not any(loading_info.values()), loading_info
        for model in saved, torch.load({str(tmp_path / "model.pt")!r}, weights_only=False):
            print(model(**make_batch(3, 0, 2)).loss.item())
    """)
    assert list(map(float, process.stdout.split())) == pytest.approx([run_forward(model).loss.item()] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("probiou", {}, "probiou"),
        ("n-ciou", {"m": 3}, "'m'"),
        ("ciou", {"matcher": "kld"}, "kld"),
        ("NWD", {}, "in pixels"),
        ("ciou", {"matcher": "nwd"}, "in pixels"),
    ],
)
def test_invalid_arguments_keep_the_previous_loss(kind, options, message):
    model = use_loss(make_detector("Yolos"), "nwd", constant=0.02)
    function = model.loss_function
    with pytest.raises((TypeError, ValueError), match=message):
        use_loss(model, kind, **options)
    assert model.loss_function is function


@pytest.mark.parametrize("name", ["YolosModel", "OwlViTForObjectDetection"])
def test_unsupported_models_raise(name):
    unsupported = getattr(transformers, name)
    with torch.device("meta"):
        model = unsupported(unsupported.config_class())
    with pytest.raises(TypeError, match=f"{name} is not supported"):
        use_loss(model, "ciou")


def test_subclass_requires_a_builtin_loss_function():
    class Subclass(transformers.YolosForObjectDetection):
        pass

    model = Subclass(make_detector("Yolos").config)
    with pytest.raises(TypeError, match="setting loss_type"):
        use_loss(model, "ciou")
    model.loss_type = "ForObjectDetection"
    assert find_changed_terms(compute_terms(model), compute_terms(use_loss(model, "ciou"))) == {"loss_giou"}


def test_custom_loss_function_raises_and_is_kept():
    model = make_detector("Yolos")
    model.loss_function = custom_function = lambda *args: upstream.ForObjectDetectionLoss(*args)
    with pytest.raises(TypeError, match="loss_function must be one of"):
        use_loss(model, "ciou")
    assert restore_loss(model).loss_function is custom_function


@pytest.mark.parametrize("name", ["ImageLoss", "HungarianMatcher", "generalized_box_iou"])
def test_version_without_a_required_name_raises(name, monkeypatch):
    monkeypatch.delattr(upstream, name)
    with pytest.raises(RuntimeError, match=re.escape(f"transformers {transformers.__version__} is not supported")):
        use_loss(make_detector("Yolos"), "ciou", matcher="ciou")


def test_version_that_bypasses_loss_boxes_raises_at_the_first_step(monkeypatch):
    model = use_loss(make_detector("Yolos"), "ciou")
    monkeypatch.setattr(upstream.ImageLoss, "get_loss", lambda self, _, *args: type(self).loss_boxes(self, *args))
    with pytest.raises(RuntimeError, match="never called loss_boxes"):
        run_forward(model)
