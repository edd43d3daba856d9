"""The documentation's examples give the values that they state, and its lists and charts are up to date."""

import ast
import re
import runpy
import shlex
import shutil
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import mgiou
import pytest
import torch
import torchvision

import ioukit
from ioukit.cli.main import main
from ioukit.datasets.coco import read_coco
from ioukit.integrations import loss_state
from ioukit.kinds.registry import find_kind
from ioukit.lab.experiments import read_pairs
from testing.fixtures import reference_ops
from testing.fixtures.doc_pages import (
    PAGES,
    apply_changes,
    assert_calls_are_equal,
    find_code_blocks,
    read_code_blocks,
    read_page,
    read_page_at_commit,
)
from testing.fixtures.ultralytics_models import import_ultralytics_offline, make_batch
from testing.processes import ROOT, run_doc_examples, run_python

# A dedicated test runs each of these pages, in this module or in that of the page's subject.
PAGES_WITH_DEDICATED_TESTS = {
    "README.md",
    "docs/frameworks/torchmetrics.md",
    "docs/frameworks/ultralytics-nms.md",
    *(f"docs/{name}.md" for name in ("contributing", "dataset-conversions", "experiments", "migrating", "quickstart")),
    *(f"docs/frameworks/{name}.md" for name in ("mmdet", "torchvision", "transformers", "ultralytics", "yolox")),
}
SELF_CHECKING_PAGES = [
    page for page in PAGES if read_code_blocks(page, "python") and page not in PAGES_WITH_DEDICATED_TESTS
]

RELEASE_COMMIT = "8e7904ff2da240403e29953c72690f8d28990f7b"  # 0.1.0
# That release's pages whose examples need no training framework.
RELEASED_PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("api", "collisions", "detection", "evaluation", "formats")),
    *(f"docs/{name}.md" for name in ("migrating", "own-kinds", "quickstart", "recipes")),
]


@pytest.mark.parametrize("page", SELF_CHECKING_PAGES)
@pytest.mark.slow
def test_examples_pass_their_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_doc_examples(page)


def test_quickstart_passes_its_assertions(eager):
    """Runs on the eager backend, since the page would compile a kernel for nearly every line."""
    run_doc_examples("docs/quickstart.md")


@pytest.mark.parametrize("page", [*SELF_CHECKING_PAGES, "docs/quickstart.md", "docs/dataset-conversions.md"])
def test_each_example_has_an_assertion(page):
    for block in read_code_blocks(page, "python"):
        module = ast.parse(block)
        has_only_definitions = all(isinstance(x, ast.Import | ast.ImportFrom | ast.FunctionDef) for x in module.body)
        has_assertion = any(isinstance(node, ast.Assert) for node in ast.walk(module))
        assert has_only_definitions or has_assertion, f"this example must assert its result:\n{block}"


@pytest.mark.slow
def test_readme_prints_the_values_in_its_comments(capsys):
    namespace = run_doc_examples("README.md")
    expected_lines = re.findall(r"^print\(.*\)  # (.*)$", read_page("README.md"), re.MULTILINE)
    assert expected_lines
    assert capsys.readouterr().out.splitlines() == expected_lines
    assert [loss.kind for loss in loss_state(namespace["model"])] == ["n-ciou"]


@pytest.mark.parametrize("page", RELEASED_PAGES)
def test_released_examples_still_run(page, eager):
    markdown = read_page_at_commit(page, RELEASE_COMMIT)
    if markdown is None:
        pytest.skip("needs the git history")
    blocks = find_code_blocks(markdown, "python")
    assert blocks
    exec("\n".join(blocks), {})


def test_transformers_example_installs_the_loss(tmp_path, monkeypatch, eager):
    pytest.importorskip("transformers")
    from testing.fixtures.detr_models import make_batch, make_detector

    monkeypatch.chdir(tmp_path)
    make_detector("Detr").save_pretrained("facebook/detr-resnet-50")  # a local directory prevents the download
    model = run_doc_examples("docs/frameworks/transformers.md")["model"]
    assert model.loss_function.box_loss.criterion.options == {"n": 5}
    assert model(**make_batch(2)).loss > 0


def test_mmdet_config_installs_the_loss(tmp_path, eager):
    pytest.importorskip("mmdet")
    from testing.fixtures.mmdet_models import build_model

    (config,) = read_code_blocks("docs/frameworks/mmdet.md", "python")
    (tmp_path / "config.py").write_text(f"_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n{config}")
    head = build_model(tmp_path / "config.py", {"backbone.init_cfg": None}).bbox_head
    assert head.reg_decoded_bbox
    assert head.loss_bbox.loss.criterion.kind == "n-ciou"


@pytest.mark.slow
def test_ultralytics_examples_and_equivalent_calls(tmp_path, monkeypatch):
    """Runs in a subprocess, since Ultralytics sets its settings directory on first import."""
    if not find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    run_python(f"import pathlib, {__name__} as module; module.check_ultralytics_pages(pathlib.Path.cwd())")


def check_ultralytics_pages(directory):
    """Untrained weights in `directory` replace the downloads. `train` is mocked, since the adapter's tests run it."""
    with import_ultralytics_offline(directory) as ultralytics, mock.patch.object(ultralytics.YOLO, "train") as train:
        untrained_model = ultralytics.YOLO("yolo11n.yaml")
        for weights_path in directory / "yolo11n.pt", directory / "runs/detect/train/weights/last.pt":
            weights_path.parent.mkdir(parents=True, exist_ok=True)
            untrained_model.save(weights_path)
        network = run_doc_examples("docs/frameworks/ultralytics.md")["network"]
        assert train.call_count == 2
        assert network(make_batch(network))[0].sum() > 0
        assert network.criterion.losses[0].criterion.kind == "n-ciou"
        assert_calls_are_equal("Ultralytics", ultralytics.utils.metrics)


def test_contributing_guide_patches_apply_and_match_the_reference(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    (tmp_path / "testing/references").mkdir(parents=True)
    shutil.copy(ROOT / "testing/references/published.py", tmp_path / "testing/references")
    apply_changes("docs/contributing.md", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    examples = "".join(read_code_blocks("docs/contributing.md", "python"))
    output = run_python(f"{examples}\nprint(ioukit.iou_loss([0, 1, 4, 2], [1, 0, 3, 5], 'edge-iou'))").stdout
    reference_class = runpy.run_path(tmp_path / "testing/references/published.py")["PublishedLosses"]
    reference_losses = reference_class(torch.tensor([[0.0, 1, 4, 2]]), torch.tensor([[1.0, 0, 3, 5]]))
    assert float(output) == pytest.approx(reference_losses["edge-iou"]().item())


@pytest.mark.parametrize(
    ("heading", "library"), [("torchvision", torchvision.ops), ("The `mgiou`", mgiou)], ids=["torchvision", "mgiou"]
)
def test_equivalent_calls_match_the_library(heading, library, eager):
    assert_calls_are_equal(heading, library)


# The exact 3-D reference is slow, so it gets fewer shapes.
@pytest.mark.parametrize(("heading", "shape_count"), [("MMCV", 20), ("PyTorch3D", 5)])
def test_equivalent_calls_match_the_exact_reference(heading, shape_count, eager):
    assert_calls_are_equal(heading, reference_ops, shape_count)


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    inline_commands = re.findall(r"`(ioukit \w+ --.*?)`", read_page(page))
    script = "".join(read_code_blocks(page, "sh")) + "\n".join(inline_commands)
    for command, arguments in re.findall(r"(?:^|/)ioukit (\w+)(.*)", script, re.MULTILINE):
        with mock.patch.object(import_module(f"ioukit.cli.commands.{command}"), "run") as run:
            main([command, *shlex.split(arguments, comments=True)])
        run.assert_called_once()


@pytest.mark.parametrize("page", PAGES)
def test_referenced_files_exist(page):
    paths = re.findall(r"(?<![\w/])(?:benchmarks|docs|examples|tests)/[\w/-]+\.(?:py|md)", read_page(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_sample_files_parse(tmp_path):
    (tmp_path / "labels.json").write_text(*read_code_blocks("docs/demo.md", "json"))
    (tmp_path / "pairs.csv").write_text(*read_code_blocks("docs/experiments.md", "text"))
    assert read_coco(tmp_path / "labels.json").shapes.tolist() == [[10, 20, 30, 40]]
    assert read_pairs(tmp_path / "pairs.csv", "xyxy")[1].tolist() == [[1, 1, 4, 5], [5, 6, 9, 9]]


@pytest.mark.parametrize("kind", ioukit.list_kinds())
def test_each_kind_is_documented_with_its_options(kind):
    (row,) = (line for line in read_page("docs/kinds.md").splitlines() if line.startswith(f"| `{kind}`"))
    for option in find_kind(kind).options.keys() - {"inner", "focaler", "n"}:
        assert f"`{option}" in row


def test_each_format_is_documented():
    assert [fmt for fmt in ioukit.list_formats() if f"| `{fmt}` |" not in read_page("docs/formats.md")] == []


def test_each_public_name_is_in_the_api_reference():
    assert [name for name in ioukit.__all__ if f"::: ioukit.{name}\n" not in read_page("docs/api-reference.md")] == []


def test_nav_lists_exactly_the_existing_pages():
    nav_pages = set(re.findall(r'"([\w/-]+\.md)"', read_page("zensical.toml").partition("nav = ")[2]))
    assert nav_pages == {page.removeprefix("docs/") for page in PAGES if page.startswith("docs/")}


def test_readme_states_the_kind_count():
    assert f"{len(ioukit.list_kinds())} kinds" in read_page("README.md")


def test_chart_shows_the_recorded_ratios():
    for bars in runpy.run_path(ROOT / "docs/draw_pictures.py")["read_panels"]().values():
        for bar in bars:
            assert f">{bar.label}<" in read_page("docs/ratios.svg"), "run python docs/draw_pictures.py"
