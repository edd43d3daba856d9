"""Transposes one block between an array of structs in memory and one vector per component in registers.

A `valid_count` is the number of elements left in the row, which may be fewer than the lanes. It is None for a block
that is known to be full. Memory past the end of the row is never accessed.
"""

from collections.abc import Sequence
from typing import Protocol

from llvmlite import ir

from ....utils.numba_compat import cgutils
from ..loop_emitter import Index
from .vector_ops import F64, I32, I64, Value, VectorBuilder

_MAX_WIDTH_FOR_WIDE_SEGMENTS = 16  # with more components, segments above 16 bytes take too many shuffles


class Accessor(Protocol):
    """Loads and stores one array's items for one block. `index` is empty unless the items have a vertex axis."""

    def load_components(self, index: Index) -> list[Value]: ...

    def store_components(self, components: Sequence[Value], index: Index) -> None: ...


class StructAccessor:
    """Accesses consecutive items of `width` components each.

    Before AVX-512, shuffles are cheap only within a 16-byte segment of a register. So memory is loaded one segment at
    a time, directly into the part of a register where its values will stay, and is stored likewise.
    """

    def __init__(self, vectors: VectorBuilder, pointer: Value, width: int, valid_count: Value | None) -> None:
        self.vectors, self.builder, self.width, self.valid_count = vectors, vectors.builder, width, valid_count
        element_type, lane_count = pointer.type.pointee, vectors.lane_count
        segment_bytes = vectors.segment_bytes if width <= _MAX_WIDTH_FOR_WIDE_SEGMENTS else 16
        size = min(lane_count, segment_bytes // (8 if element_type == F64 else 4)) if width > 1 else lane_count
        self.segment_size, self.block_type = size, ir.VectorType(element_type, lane_count * width)
        # The segments in register order; and for each value in that order, its index in the transposed block.
        self.segments = [start + i for i in range(width) for start in range(0, self.block_type.count // size, width)]
        offsets = [segment * size + i for segment in self.segments for i in range(size)]
        self.permutation = [offset % width * lane_count + offset // width for offset in offsets]
        self.array_pointer = self.pointer = pointer
        if valid_count is not None:  # a partial block is staged in a buffer on the stack
            buffer = self.builder.bitcast(cgutils.alloca_once(self.builder, self.block_type), pointer.type)
            self.pointer = self.builder.select(vectors.is_full_block(valid_count), pointer, buffer)

    def load_components(self, index: Index = ()) -> list[Value]:
        self._copy_partial_block(self.array_pointer, self.pointer)
        vectors, lane_count = self.vectors, self.vectors.lane_count
        inverse = sorted(range(len(self.permutation)), key=self.permutation.__getitem__)
        segments = [self.builder.load(self._get_segment_pointer(segment), align=4) for segment in self.segments]
        block = self._prevent_shuffle_fusion(self._concatenate_vectors(segments))
        return [vectors.shuffle(block, block, inverse[i : i + lane_count]) for i in range(0, len(inverse), lane_count)]

    def store_components(self, components: Sequence[Value], index: Index = ()) -> None:
        transposed = self._concatenate_vectors(components)
        block = self._prevent_shuffle_fusion(self.vectors.shuffle(transposed, transposed, self.permutation))
        for i, segment in enumerate(self.segments):
            values = self.vectors.shuffle(block, block, range(i * self.segment_size, (i + 1) * self.segment_size))
            self.builder.store(values, self._get_segment_pointer(segment), align=4)
        self._copy_partial_block(self.pointer, self.array_pointer)

    def _copy_partial_block(self, source: Value, destination: Value) -> None:
        if self.valid_count is None:
            return
        builder, vectors, block_type = self.builder, self.vectors, self.block_type
        with builder.if_then(builder.not_(vectors.is_full_block(self.valid_count))):
            if destination is self.pointer:  # unused lanes load zeros
                builder.store(block_type(None), builder.bitcast(destination, block_type.as_pointer()), align=4)
            with cgutils.for_range(builder, builder.mul(self.valid_count, I64(self.width))) as loop:
                value = builder.load(vectors.offset_pointer(source, loop.index))
                builder.store(value, vectors.offset_pointer(destination, loop.index))

    def _get_segment_pointer(self, segment: int) -> Value:
        pointer = self.vectors.offset_pointer(self.pointer, segment * self.segment_size)
        return self.builder.bitcast(pointer, ir.VectorType(self.block_type.element, self.segment_size).as_pointer())

    def _prevent_shuffle_fusion(self, x: Value) -> Value:
        """Return `x` behind a fence. LLVM would merge the shuffles before and after into slow cross-segment ones."""
        return self.vectors.call_intrinsic("arithmetic.fence", x.type, x.type, x)

    def _concatenate_vectors(self, vectors: Sequence[Value]) -> Value:
        """Return the concatenation of `vectors`, with padding at the end: a shuffle takes two of equal length."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [self.vectors.shuffle(x, y, range(2 * x.type.count)) for x, y in pairs]
        return vectors[0]


class UnrolledVertexAccessor:
    """Accesses items of a few vertices, each of `width` components, by loading and storing whole items as `structs`."""

    def __init__(self, structs: StructAccessor, width: int) -> None:
        self.structs, self.width = structs, width
        self._loaded: list[Value] = []
        self._pending: list[Value] = []

    def load_components(self, index: Index) -> list[Value]:
        (vertex,) = index
        self._loaded = self._loaded or self.structs.load_components()
        return self._loaded[vertex * self.width : (vertex + 1) * self.width]

    def store_components(self, components: Sequence[Value], index: Index) -> None:
        """Buffer `components` until the last vertex. The vertices must be stored in order."""
        self._pending += components
        if len(self._pending) == self.structs.width:
            self.structs.store_components(self._pending)


class GatherAccessor:
    """Gathers and scatters one vertex of items that are `stride` values apart. Unused lanes alias the last item."""

    def __init__(
        self, vectors: VectorBuilder, pointer: Value, width: int, stride: Value, valid_count: Value | None
    ) -> None:
        self.vectors, self.builder, self.width = vectors, vectors.builder, width
        items = [I64(lane) for lane in range(vectors.lane_count)]
        if valid_count is not None:
            last = self.builder.sub(valid_count, I64(1))
            items = [vectors.min_index(item, last) for item in items]
        self.item_pointers = [vectors.offset_pointer(pointer, self.builder.mul(item, stride)) for item in items]

    def load_components(self, index: Index) -> list[Value]:
        components = [ir.VectorType(self.item_pointers[0].type.pointee, self.vectors.lane_count)(None)] * self.width
        for lane in range(self.vectors.lane_count):
            for i, pointer in enumerate(self._get_component_pointers(lane, index)):
                components[i] = self.builder.insert_element(components[i], self.builder.load(pointer), I32(lane))
        return components

    def store_components(self, components: Sequence[Value], index: Index) -> None:
        for lane in reversed(range(self.vectors.lane_count)):  # so that the last valid lane overwrites its aliases
            for component, pointer in zip(components, self._get_component_pointers(lane, index), strict=True):
                self.builder.store(self.builder.extract_element(component, I32(lane)), pointer)

    def _get_component_pointers(self, lane: int, index: Index) -> list[Value]:
        vectors, (vertex,) = self.vectors, index
        vertex_pointer = vectors.offset_pointer(self.item_pointers[lane], vectors.scale_index(vertex, self.width))
        return [vectors.offset_pointer(vertex_pointer, i) for i in range(self.width)]
