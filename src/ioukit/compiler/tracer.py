"""Records a formula, and autograd's gradient of it, as a graph of primitive operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import LoweringError
from ..utils.torch_compat import TorchDispatchMode
from .decompositions import DECOMPOSITIONS
from .formula import Components
from .hints import Hints, collect_hints
from .ir import (
    COMPARISONS,
    REDUCTIONS,
    Graph,
    KernelSpec,
    Node,
    Op,
    Outputs,
    find_live_nodes,
    find_operand_dependencies,
)
from .transcendental import FUNCTIONS

_FLOAT_ONLY_PRIMITIVES = {Op.ADDCMUL, Op.DIV, Op.ABS, Op.SQRT, Op.FLOOR, Op.ROUND}
_PRIMITIVES = COMPARISONS | _FLOAT_ONLY_PRIMITIVES | {
    Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MAXIMUM, Op.MINIMUM, Op.WHERE,
    Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.BITWISE_NOT, Op.BITWISE_LEFT_SHIFT, Op.BITWISE_RIGHT_SHIFT,
}  # fmt: skip
_SUPPORTED_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)

# ATen operators, by name.
_ATEN_PRIMITIVES = {op.value: op for op in _PRIMITIVES}
_ATEN_REDUCTIONS = {op.value: op for op in REDUCTIONS}
_ATEN_VIEWS = {"view", "squeeze", "unsqueeze"}
_ATEN_COPIES = {"detach", "alias", "clone", "expand", "_to_copy"}
_ATEN_CONSTANTS = {"scalar_tensor", "lift_fresh", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like"}
_ATEN_CONSTANTS |= {"new_zeros", "new_ones", "new_full"}
_ATEN_INDEX_PRODUCERS = {"arange", "view", "detach"}  # may return a 1-D index tensor, which has no element dimension


def trace_kernel(spec: KernelSpec, tracer: "Tracer | None" = None) -> Graph:
    """Return the graph of `spec` without dead code, or raise `LoweringError`.

    Call it on a worker thread, where the caller's no_grad, autocast, modes and hooks cannot alter the trace.
    """
    tracer = tracer or Tracer()
    try:
        with collect_hints(is_fast_path=True) as hints:
            fast_path_outputs = _trace_outputs(spec, tracer)
        guards = _build_guards(hints, tracer)
        with collect_hints(is_fast_path=False) as hints:
            outputs = _trace_outputs(spec, tracer)
    except LoweringError as error:
        advice = "Rewrite that expression, or run under ioukit.backend('eager')"
        raise LoweringError(f"{spec.formula.name} cannot be compiled: {error}. {advice}") from error
    skip_condition = None if hints.skip_condition is None else tracer.get_node_id(hints.skip_condition, torch.bool)
    graph = Graph(dict(enumerate(tracer.nodes)), outputs, guards, fast_path_outputs, skip_condition)
    output_nodes = chain.from_iterable(variant.output_nodes for variant in graph.variants)
    return graph._replace(nodes=find_live_nodes(graph.nodes, output_nodes))


def _build_guards(hints: Hints, tracer: "Tracer") -> tuple[int, ...]:
    """Return the assumptions in `hints` as one conjunction per set of operands, so a matrix tests each shape once."""

    def split_conjunction(node_id: int) -> list[int]:
        node = tracer.nodes[node_id]
        return [term for i in node.inputs for term in split_conjunction(i)] if node.op is Op.BITWISE_AND else [node_id]

    def join_terms(terms: Iterable[int]) -> int:
        return reduce(lambda *inputs: tracer.add_elementwise(Op.BITWISE_AND, torch.bool, inputs), terms)

    with tracer:
        conditions = [x.all(0) if x.ndim > 1 else x for x in hints.assumptions]
        if conditions and hints.masked is not None:
            conditions = [reduce(torch.bitwise_and, conditions) | hints.masked]
    condition_ids = [tracer.get_node_id(x, torch.bool) for x in conditions]
    dependencies, terms_by_operands = find_operand_dependencies(dict(enumerate(tracer.nodes))), defaultdict(list)
    for term in dict.fromkeys(chain(*map(split_conjunction, condition_ids))):
        terms_by_operands[dependencies[term]].append(term)
    return tuple(map(join_terms, terms_by_operands.values()))


def _trace_outputs(spec: KernelSpec, tracer: "Tracer") -> Outputs:
    """Run the formula and any backward pass on placeholder tensors, and return the outputs that `KernelSpec` lists."""
    formula, grad_indices = spec.formula, spec.grad_operand_indices
    operands = [_add_operand(spec, operand, tracer) for operand in range(len(spec.axes))]
    scalars = [
        tracer.add_input(Node(Op.SCALAR, torch.float64, scalar_index=i), torch.ones((), dtype=torch.float64))
        for i in range(spec.scalar_count)
    ]
    outputs: list[Components] = []
    with tracer, torch.autograd.set_detect_anomaly(False):
        results = formula(operands[: len(formula.item_shapes)], scalars[: formula.scalar_count])
        if sizes := [result.numel() for result in results if result.numel() != 1]:
            raise LoweringError(f"a result has {sizes[0]} values per element; expected 1")
        if grad_indices:
            if spec.reduce_sum:
                objective = results[0] / scalars[-1]
            else:
                scale, pairs = 1 / scalars[-1], zip(results, operands[-1], strict=True)
                objective = reduce(torch.add, (result * (grad_output * scale) for result, grad_output in pairs))
            components = [component for operand in grad_indices for component in operands[operand]]
            objective.requires_grad_()  # it may be a constant
            gradients = iter(torch.autograd.grad(objective, components, materialize_grads=True))
            outputs += [[next(gradients) for _ in operands[operand]] for operand in grad_indices]
    if spec.reduce_sum:
        outputs += [[result] for result in results]
    elif not grad_indices:
        outputs.append(results)
    return tuple(tuple(tracer.get_node_id(component, spec.dtype) for component in output) for output in outputs)


def _add_operand(spec: KernelSpec, operand: int, tracer: "Tracer") -> Components:
    """Return a placeholder tensor for each component of `operand`."""
    axes = (spec.axes[operand],) if spec.axes[operand] else ()
    placeholders = []
    for component in range(spec.count_components(operand)):
        tensor = torch.zeros((*axes, 1), dtype=spec.dtype, requires_grad=operand in spec.grad_operand_indices)
        node = Node(Op.COMPONENT, spec.dtype, axes=_get_axes(tensor), operand=operand, component=component)
        placeholders.append(tracer.add_input(node, tensor))
    return placeholders


class Tracer(TorchDispatchMode):
    """Records the ATen operators that run on one element. Unlike `make_fx` it imports nothing, which saves over 1 s.

    A tensor's last dimension, of size 1, is that element, and each dimension of a larger size is a vertex axis. The
    tensor's node has either all of those axes or none.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []  # a node's id is its index
        self._node_ids: dict[Hashable, int] = {}
        # Node ids by alias key. The reference to the tensor prevents the reuse of its address.
        self._bindings: dict[Hashable, tuple[int, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping Dynamo would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.rstrip("_")  # an in-place operator rebinds its argument to the new node
        if name not in _ATEN_PRIMITIVES:
            with self:
                decomposed = func.decompose(*args, **kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        if name == "_local_scalar_dense":
            raise LoweringError("it reads a value of a tensor (if, bool, float or item); select with torch.where")
        result = func(*args, **kwargs)
        self._bind_tensor(result, self._lower_operator(name, args, kwargs, result))
        return result

    def get_node_id(self, value: Tensor | float, dtype: torch.dtype) -> int:
        """Return the id of the node that holds `value` as `dtype`, adding a constant or a cast if necessary."""
        if dtype not in _SUPPORTED_DTYPES:
            raise LoweringError(f"the dtype {dtype} is not supported")
        if not isinstance(value, Tensor):
            return self._add_node(Node(Op.CONSTANT, dtype, value=torch.tensor(value, dtype=dtype).item()))
        if (key := _get_alias_key(value)) not in self._bindings:
            raise LoweringError("it uses a captured tensor; pass that value as an option")
        node_id, _ = self._bindings[key]
        return node_id if value.dtype == dtype else self.add_elementwise(Op.CAST, dtype, [node_id])

    def add_input(self, node: Node, placeholder: Tensor) -> Tensor:
        """Return `placeholder`, which from now on stands for `node`."""
        self._bind_tensor(placeholder, self._add_node(node))
        return placeholder

    def add_elementwise(self, op: Op, dtype: torch.dtype, inputs: Sequence[int]) -> int:
        """Return the id of the node `op(*inputs)`. Those of `inputs` that have axes must have the same ones."""
        return self._add_node(Node(op, dtype, tuple(inputs), max(self.nodes[i].axes for i in inputs)))

    def _lower_operator(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
        """Return the id of the node for `result`, which the ATen operator `name` returned."""
        if not isinstance(result, Tensor) or (result.shape[-1:].numel() != 1 and name not in _ATEN_INDEX_PRODUCERS):
            raise LoweringError(f"the operation {name!r} is not element-wise")
        dtype = result.dtype
        if name in _ATEN_CONSTANTS and (name != "lift_fresh" or result.numel() == 1):
            return self.get_node_id(result.flatten()[0].item(), dtype)
        if name in _ATEN_COPIES:
            return self._broadcast_value(args[0], dtype, result)
        if name in _ATEN_VIEWS:
            base = self.get_node_id(args[0], args[0].dtype)
            return base if dtype == args[0].dtype else self.add_elementwise(Op.BITCAST, dtype, [base])
        if (node_id := self._lower_axis_operator(name, args, result)) is not None:
            return node_id
        op = Op.BITWISE_OR if dtype == torch.bool and name == "add" else _ATEN_PRIMITIVES.get(name)
        if op is not None and not kwargs and (dtype.is_floating_point or op not in _FLOAT_ONLY_PRIMITIVES):
            common_dtype = torch.result_type(*args) if op in COMPARISONS else dtype
            dtypes = (torch.bool, common_dtype, common_dtype) if op is Op.WHERE else (common_dtype,) * len(args)
            inputs = [self._broadcast_value(*typed_arg, result) for typed_arg in zip(args, dtypes, strict=True)]
            return self.add_elementwise(op, dtype, inputs)
        name = name if op is None else op.value  # a boolean `add` with `alpha` must not decompose as arithmetic
        with self:
            if name in FUNCTIONS:
                decomposed = FUNCTIONS[name](*(torch.as_tensor(arg, dtype=dtype) for arg in args))
            elif name in DECOMPOSITIONS:
                decomposed = DECOMPOSITIONS[name](*args, **kwargs)
            else:
                raise LoweringError(f"the operation {name!r}{f' with {kwargs}' if kwargs else ''} is not supported")
        return self._broadcast_value(decomposed, dtype, result)

    def _lower_axis_operator(self, name: str, args: Any, result: Tensor) -> int | None:
        """Return the id of the node for `result`, or None unless `name` is a supported operator along vertex axes."""
        dtype, axes = result.dtype, _get_axes(result)
        if name == "arange" and len(args) == 1:
            return self._add_node(Node(Op.ARANGE, dtype, axes=axes))
        if name == "roll" and len(axes) == 1 and list(args[1]) in ([1], [-1]):
            return self._add_node(Node(Op.ROLL, dtype, (self.get_node_id(args[0], dtype),), axes, shift=args[1][0]))
        if name in ("index_select", "index_add") and len(axes) == 1:
            inputs = tuple(self.get_node_id(x, x.dtype) for x in args if isinstance(x, Tensor))
            return self._add_node(Node(Op(name), dtype, inputs, axes))
        if name in _ATEN_REDUCTIONS and len(args) > 1 and args[0].ndim:
            return self._lower_reduction(_ATEN_REDUCTIONS[name], args[0], args[1], dtype)
        return None

    def _lower_reduction(self, op: Op, x: Tensor, dims: int | Sequence[int], dtype: torch.dtype) -> int | None:
        """Add one node per reduced axis, and return the last id. Return None for a reduction across elements."""
        dims = sorted(dim % x.ndim for dim in torch.tensor(dims).view(-1).tolist())
        if not dims or dims[-1] == x.ndim - 1:
            return None
        node_id = self.get_node_id(x, dtype)
        for dim in reversed(dims):
            if x.shape[dim] > 1:
                reduced_dim, input_axes = sum(size > 1 for size in x.shape[:dim]), self.nodes[node_id].axes
                axes = input_axes[:reduced_dim] + input_axes[reduced_dim + 1 :]
                node = Node(op, dtype, (node_id,), axes, reduced_dim=reduced_dim, reduced_axis=x.shape[dim])
                node_id = self._add_node(node)
        return node_id

    def _broadcast_value(self, value: Tensor | float, dtype: torch.dtype, result: Tensor) -> int:
        """Return the id of `value` as `dtype`, broadcast to the axes of `result` unless it has rank 0."""
        node_id, axes = self.get_node_id(value, dtype), _get_axes(result)
        if not isinstance(value, Tensor) or len(self.nodes[node_id].axes) in (0, len(axes)):
            return node_id
        padded_shape = (1,) * (result.ndim - value.ndim) + tuple(value.shape)
        sizes = [size for size, result_size in zip(padded_shape, result.shape, strict=True) if result_size > 1]
        input_dims = tuple(dim for dim, size in enumerate(sizes) if size > 1)
        return self._add_node(Node(Op.BROADCAST, dtype, (node_id,), axes, input_dims=input_dims))

    def _bind_tensor(self, tensor: Tensor, node_id: int) -> None:
        self._bindings[_get_alias_key(tensor)] = node_id, tensor

    def _add_node(self, node: Node) -> int:
        """Return the id of `node`, or that of an identical earlier one: common-subexpression elimination."""
        # Unlike `==`, `repr` distinguishes -0.0 from 0.0 and matches NaN with NaN.
        key = (node.dtype, repr(node.value)) if node.op is Op.CONSTANT else node
        node_id = self._node_ids.setdefault(key, len(self.nodes))
        if node_id == len(self.nodes):
            self.nodes.append(node)
        return node_id


def _get_axes(x: Tensor) -> tuple[int, ...]:
    return () if x.numel() == 1 else tuple(size for size in x.shape if size > 1)


def _get_alias_key(x: Tensor) -> Hashable:
    """Return a key that is equal for views of the same values, whatever their dimensions of size 1."""
    if x.numel() == 1:
        return x.data_ptr(), x.dtype
    return x.data_ptr(), x.dtype, *(axis for axis in zip(x.shape, x.stride(), strict=True) if axis[0] > 1)
