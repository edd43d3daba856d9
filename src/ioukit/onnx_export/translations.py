"""Registers a translation of each custom operator with ONNX Script, from which `torch.onnx.export` reads them.

The exporter reads that registry before it runs the model, so `ioukit` imports this module right after `onnxscript`.
A translation takes its operator's arguments, with an `onnx_ir.Value` for each tensor.
"""

# ONNX Script parses the annotations of a translation, and warns of each that is not an ONNX type.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-untyped-decorators

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxscript import evaluator
from onnxscript.function_libs.torch_lib.registration import torch_op

from ..compiler.formula import Formula
from ..search.pairwise import PairwiseFormula
from .builder import GraphBuilder
from .nms import Suppressor, emit_nms
from .pairs import emit_launch
from .postprocessing import CandidateRule, emit_postprocessing


@contextmanager
def _record_nodes() -> Iterator[GraphBuilder]:
    """Yield a builder whose nodes replace the operator that is being translated."""
    yield (graph := GraphBuilder())
    recorder: Any = evaluator.default()
    recorder.nodes.extend(graph.nodes)


@torch_op("ioukit::launch", trace_only=True)
def translate_launch(key, operands, scalars, divisor, needs_grad, reduce_sum, output_shape):
    formula = Formula.from_key(key)
    if needs_grad or reduce_sum or output_shape is not None:
        raise NotImplementedError(
            f"a gradient or a reduction of {formula.name} cannot be exported to ONNX. Export iou, or iou_loss with "
            "reduction='none', and reduce its result in PyTorch"
        )
    with _record_nodes() as graph:
        return [emit_launch(graph, formula, operands, scalars)]


@torch_op("ioukit::suppress", trace_only=True)
def translate_nms(key, bounds, operands, scalars, scores, labels, is_soft, threshold, max_kept):
    if is_soft:
        raise NotImplementedError("soft_nms cannot be exported to ONNX. Use nms or postprocess_detections")
    suppressor = Suppressor.from_operands(
        PairwiseFormula.from_keys(key, bounds), operands, scalars, [threshold], max_kept
    )
    with _record_nodes() as graph:
        return [emit_nms(graph, suppressor, operands[0], scores, labels)]


@torch_op("ioukit::postprocess", trace_only=True)
def translate_postprocessing(
    key,
    bounds,
    operands,
    scalars,
    scores,
    iou_thresholds,
    score_thresholds,
    max_detections,
    max_candidates,
    is_multi_label,
    is_class_agnostic,
):
    pairwise = PairwiseFormula.from_keys(key, bounds)
    suppressor = Suppressor.from_operands(pairwise, operands, scalars, iou_thresholds, max_detections)
    rule = CandidateRule(score_thresholds, max_candidates, is_multi_label)
    with _record_nodes() as graph:
        return emit_postprocessing(graph, suppressor, rule, operands[0], scores, is_class_agnostic)
