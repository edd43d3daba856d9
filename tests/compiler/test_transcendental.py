"""The polynomial approximations agree with libm to a few units in the last place."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from ioukit.compiler.transcendental import FUNCTIONS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_libm(name, dtype):
    special = torch.tensor([0, -0.0, 1, 1e-42, 88.5, -103, 709.7, math.inf, -math.inf, math.nan], dtype=dtype)
    x = torch.cat([torch.randn(5000, dtype=dtype) * 10 ** torch.empty(5000).uniform_(-8, 5), special])
    arguments = (x, x.roll(11)) if name == "atan2" else (x,)
    eps, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    assert_within_ulps = partial(
        assert_close, rtol=4 * eps, atol=eps if name in ("sin", "cos") else tiny, equal_nan=True
    )
    assert_within_ulps(FUNCTIONS[name](*arguments), getattr(torch, name)(*arguments))
