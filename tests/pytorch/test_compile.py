"""`torch.compile` and `torch.export` run the kernels as custom operators."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import ioukit
from ioukit.frontend.config import get_call_config
from testing.assertions import compute_value_and_gradients
from testing.generators import get_face_options, make_boxes, make_loss, make_shapes
from testing.processes import run_python

pytestmark = pytest.mark.filterwarnings("error:Dynamo")

CALLS = {
    "mean": ("xyxy", lambda a, b: ioukit.iou_loss(a, b, "n-ciou", n=3, focaler=True) * 2),
    "weighted": ("xyxy", lambda a, b: ioukit.iou_loss(a, b, "giou", weight=a[:, 0], reduction="none")),
    "normalized": ("xyxy", partial(ioukit.iou_loss, kind="focal-eiou")),
    "module": ("cxcywh_rad", ioukit.IoULoss("iou", fmt="cxcywh_rad", reduction="sum")),
    "matrix": ("xyxy", lambda a, b: ioukit.pairwise_iou(a, b[1:])),
    "culled": ("cxcywh_rad", lambda a, b: ioukit.pairwise_iou(a, b[1:], fmt="cxcywh_rad")),
    "best_match": ("xyxy", lambda a, b: ioukit.best_match(a, b[1:])[1].values),
    "polygons": ("polygon", partial(ioukit.iou, fmt="polygon")),
    "polyhedra": ("polyhedron", partial(ioukit.iou, kind="mgiou", fmt="polyhedron", **get_face_options("polyhedron"))),
    "collision sum": ("xyxy", lambda a, b: ioukit.collision_loss(a, fmt="xyxy", scores=b[:, 0], mask=b[:, 1] > 0)),
    "collisions per agent": ("xyxy", lambda a, b: ioukit.collision_loss(a + b, fmt="xyxy", reduction="none")),
}


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch._dynamo.reset()


def compile_with_counter(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(lambda *x: function(*x), backend=counter, fullgraph=True, **options), counter


def list_custom_operators(graph):
    return [str(node.target) for node in graph.graph.nodes if "ioukit" in str(node.target)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_new_batch_size_does_not_recompile(name):
    fmt, function = CALLS[name]
    compiled, counter = compile_with_counter(function, dynamic=True)
    for batch_size in 11, 7, 300:
        pair = make_shapes(fmt, 2, batch_size)
        with torch.compiler.set_stance("default" if batch_size == 11 else "fail_on_recompile"):
            assert_close(compute_value_and_gradients(compiled, *pair), compute_value_and_gradients(function, *pair))
    assert list_custom_operators(counter.graphs[-1])


def test_nms_and_soft_nms_compile_to_custom_operators():
    def run_suppression(shapes, scores):
        kept_shapes = shapes[ioukit.nms(shapes, scores, 0.3, labels=scores > 0.5)]
        return kept_shapes, *ioukit.soft_nms(shapes, scores, max_kept=9)

    compiled, counter = compile_with_counter(run_suppression, dynamic=True)
    for batch_size in 11, 300:
        inputs = make_boxes("xyxy", batch_size), torch.rand(batch_size)
        with torch.compiler.set_stance("default" if batch_size == 11 else "fail_on_recompile"):
            assert_close(compiled(*inputs), run_suppression(*inputs))
    assert len(list_custom_operators(counter.graphs[-1])) == 2


def test_compiled_module_updates_the_running_mean():
    module, eager_module = (ioukit.IoULoss("wiou-v3", momentum=0.5) for _ in range(2))
    compiled, counter = compile_with_counter(module, dynamic=True)
    for batch_size in 11, 7:
        pair = make_boxes("xyxy", 2, batch_size)
        with torch.compiler.set_stance("default" if batch_size == 11 else "fail_on_recompile"):
            actual = compute_value_and_gradients(compiled, *pair)
            assert_close(actual, compute_value_and_gradients(eager_module, *pair))
    assert_close(module.running_mean, eager_module.running_mean)
    assert list_custom_operators(counter.graphs[-1])


@pytest.mark.slow
def test_eager_backend_traces_the_formula_without_custom_operators():
    pair, loss = make_boxes("cxcywh_rad", 2, 9), make_loss("iou", "cxcywh_rad")
    compiled, counter = compile_with_counter(loss)
    expected = compute_value_and_gradients(compiled, *pair)
    with ioukit.backend("eager"):
        assert_close(compute_value_and_gradients(compiled, *pair), expected)
    assert [bool(list_custom_operators(graph)) for graph in counter.graphs] == [True, False]


def test_inductor_with_half_precision_and_strides():
    def compute_loss(padded_pred, target):
        return ioukit.iou_loss(padded_pred[:, 1:5].bfloat16(), target.T, "ciou")

    pred, target = make_boxes("xyxy", 2, 33)
    inputs = torch.nn.functional.pad(pred, (1, 1)), target.T.contiguous()
    assert_close(
        compute_value_and_gradients(torch.compile(compute_loss, fullgraph=True), *inputs),
        compute_value_and_gradients(compute_loss, *inputs),
        atol=1e-3,
        rtol=1e-2,
    )


def test_compiled_call_runs_triton_kernels(triton):
    fmt, function = CALLS["mean"]
    pair = make_shapes(fmt, 2, 9)
    compiled, _ = compile_with_counter(function)
    assert_close(compute_value_and_gradients(compiled, *pair), compute_value_and_gradients(function, *pair))


@pytest.mark.parametrize(("kind", "fmt"), [("iou", "xyxy"), ("n-iou", "polygon")])
@pytest.mark.slow
def test_launch_operator_passes_opcheck(kind, fmt):
    config = get_call_config(kind, fmt, {})
    operands = [make_shapes(fmt, 5, 1), make_shapes(fmt, 7)]
    grad_operands = [operands[0].clone().requires_grad_(), operands[1]]
    key, scalars, needs_input_grad = config.formulas["loss", False].key, list(config.scalars), [True, False]
    for arguments in [
        (grad_operands, scalars, [], [], False, None),
        (grad_operands, scalars, [], [], False, [5, 1]),
        (grad_operands, scalars, [35], [], True, None),
        (operands, scalars, [35], needs_input_grad, True, None),
        ([*operands, torch.rand(5, 7)], scalars, [1], needs_input_grad, False, None),
    ]:
        assert set(torch.library.opcheck(torch.ops.ioukit.launch, (key, *arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_exported_loss_keeps_its_derivatives(reduction, strict):
    loss, pair = make_loss("iou", "polygon", reduction), make_shapes("polygon", 2, 9, dtype=torch.float64)
    dynamic_batch = {0: torch.export.Dim.DYNAMIC}
    examples = tuple(shapes[:3].clone() for shapes in pair)
    program = torch.export.export(loss, examples, dynamic_shapes=(dynamic_batch, dynamic_batch), strict=strict)
    exported, decomposed = program.module(), program.run_decompositions().module()
    assert_close(compute_value_and_gradients(decomposed, *pair), compute_value_and_gradients(loss, *pair))
    assert_close(compute_value_and_gradients(exported, *pair), compute_value_and_gradients(loss, *pair))
    leaves = [shapes.clone().requires_grad_() for shapes in pair]
    assert torch.autograd.gradgradcheck(exported, leaves, fast_mode=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(pair[0].clone(), pair[1].clone())
        assert_close(*(forward_ad.unpack_dual(function(dual, pair[1])).tangent for function in (exported, loss)))


@pytest.mark.slow
def test_exported_loss_runs_in_another_process(tmp_path):
    pair = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[0.0, 0, 1, 4]])
    torch.export.save(torch.export.export(ioukit.IoULoss("n-iou", n=1), pair), tmp_path / "loss.pt2")
    process = run_python(f"""
        import torch, ioukit
        program = torch.export.load({str(tmp_path / "loss.pt2")!r})
        print(program.module()(*program.example_inputs[0]).item())
    """)
    assert float(process.stdout) == pytest.approx(0.6)
