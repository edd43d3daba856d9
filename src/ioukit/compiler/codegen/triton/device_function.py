"""Prints a graph as a Triton function that a hand-written kernel calls, and an entry point that joins the two."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from ...ir import Graph, KernelSpec
from ...scheduler import Schedule
from .kernel import emit_scalars, emit_variants, list_formula_integers
from .printer import ItemPointer, SourceBuilder, format_length


def emit_source(
    spec: KernelSpec,
    graph: Graph,
    block_size: int,
    helper_names: Sequence[str],
    body_parameters: Mapping[str, str | None],
    index_slots: Sequence[int | None],
) -> str:
    """Return the source of `evaluate_formula` and `ioukit_kernel`.

    The kernel calls `body(evaluate_formula, formula_arguments, block_size, *helper_names, *body_parameters)`. The body
    calls `evaluate_formula(formula_arguments, item_indices)` with a tuple of blocks of indices, and gets a block of
    values. Operand i is read at `item_indices[index_slots[i]]`. If that slot is None or missing, it has a single item.
    `body_parameters` has each name's integer type, or None for a pointer, and the pointers come first.
    """
    inputs, integers = [f"input{i}" for i in range(len(spec.item_shapes))], list_formula_integers(spec)
    integers["scratch_size"] = "tl.int64"
    formula_arguments = ", ".join([*inputs, "scratch", *integers])
    parameters = dict.fromkeys([*inputs, "scratch"]) | dict(body_parameters) | integers
    declarations = ", ".join(f"{name}: {dtype}" if dtype else name for name, dtype in parameters.items())
    body_arguments = ", ".join([*helper_names, *body_parameters])
    return "\n".join(
        [
            "def evaluate_formula(formula_arguments, item_indices):",
            f"    {formula_arguments} = formula_arguments",
            *_emit_function_body(spec, graph, block_size, index_slots),
            f"def ioukit_kernel({declarations}):",
            f"    body(evaluate_formula, ({formula_arguments}), {block_size}, {body_arguments})",
            "",
        ]
    )


def _emit_function_body(
    spec: KernelSpec, graph: Graph, block_size: int, index_slots: Sequence[int | None]
) -> list[str]:
    source, pointers = SourceBuilder(block_size), []
    source.add_line(f"thread_scratch = scratch + tl.program_id(0) * scratch_size + tl.arange(0, {block_size})")
    for operand, (axis, slot) in enumerate(zip_longest(spec.axes, index_slots)):
        source.add_line("item_index = item_indices[0] * 0" if slot is None else f"item_index = item_indices[{slot}]")
        width = spec.count_components(operand)
        address = f"input{operand} + item_index * ({width} * {format_length(axis)})"
        pointers.append(ItemPointer(source.assign_variable(address), width))
    zeros = source.format_constant(0.0, spec.dtype)
    source.add_line(f"result = {zeros}")
    for emitter, outputs in emit_variants(source, spec, graph, Schedule(graph), pointers, emit_scalars(source, spec)):
        source.add_line(f"result = {zeros if outputs is None else emitter.get_value(outputs[0][0], ())}")
    return [*source.lines, "    return result"]
