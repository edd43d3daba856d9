"""Exports a function to ONNX, and runs it in ONNX Runtime."""

import onnx
import onnxruntime
import torch
from torch.testing import assert_close

import ioukit


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class OnnxModel:
    """`function` as an ONNX model. The first `dynamic_rank` dimensions of each of its inputs are dynamic."""

    def __init__(self, function, *inputs, dynamic_rank=1, **options):
        dynamic_shapes = tuple(
            dict.fromkeys(range(min(dynamic_rank, x.ndim)), torch.export.Dim.DYNAMIC) for x in inputs
        )
        self.function = function
        self.program = torch.onnx.export(
            FunctionModule(function).eval(), inputs, dynamic_shapes=(dynamic_shapes,), verbose=False, **options
        )
        self.proto = self.program.model_proto
        onnx.checker.check_model(self.proto, full_check=True)
        self.session = make_session(self.proto)

    def __call__(self, *inputs):
        feeds = {spec.name: x.contiguous().numpy() for spec, x in zip(self.session.get_inputs(), inputs, strict=True)}
        outputs = tuple(map(torch.from_numpy, self.session.run(None, feeds)))
        return outputs if len(outputs) > 1 else outputs[0]

    @property
    def operators(self):
        """The names of all operators, also in subgraphs. Those that are not standard start with their domain."""
        return {node.domain + node.op_type for node in self.program.model.graph.all_nodes()}


def make_session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def assert_matches_eager(model, *inputs, **tolerances):
    with ioukit.backend("eager"):
        expected = model.function(*inputs)
    assert_close(
        model(*inputs),
        tuple(expected) if isinstance(expected, tuple | list) else expected,
        equal_nan=True,
        **tolerances,
    )


def corrupt_shapes(shapes):
    """Return `shapes` with about one coordinate in 20 set to NaN, an infinity, 0 or a negative number."""
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -3], dtype=shapes.dtype)
    return torch.where(torch.rand(shapes.shape) < 0.05, values[torch.randint(5, shapes.shape)], shapes)
