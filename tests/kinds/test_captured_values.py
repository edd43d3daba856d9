"""All backends agree on a custom kind after a value that it reads has changed."""

import os
import sys
import warnings
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import ioukit

PAIR = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1, 2]])  # with an IoU of 0.5
FACTOR = 1.0


def get_factor():
    return FACTOR


class Schedule:
    def __init__(self):
        self._factor = 1.0

    @property
    def factor(self):
        return self._factor

    def __call__(self, u):
        return u * self.factor


def read_global(monkeypatch):
    return lambda u: u * FACTOR, partial(monkeypatch.setitem, globals(), "FACTOR")


def read_global_in_helper(monkeypatch):
    return lambda u: u * get_factor(), partial(monkeypatch.setitem, globals(), "FACTOR")


def read_closure(monkeypatch):
    factor = 1.0

    def set_factor(value):
        nonlocal factor
        factor = value

    return lambda u: u * factor, set_factor


def read_nested_item(monkeypatch):
    config = SimpleNamespace(loss={"factors": [1.0]})
    return lambda u: u * config.loss["factors"][0], partial(config.loss["factors"].__setitem__, 0)


def read_property(monkeypatch):
    schedule = Schedule()
    return schedule, partial(setattr, schedule, "_factor")


def read_array_in_partial(monkeypatch):
    array = np.ones(1)
    return partial(lambda factors, u: u * float(factors[0]), array), array.fill


def read_attribute_by_string(monkeypatch):
    config = SimpleNamespace(factor=1.0)
    return lambda u: u * vars(config)["factor"], partial(setattr, config, "factor")


def read_global_under_decorator(monkeypatch):
    helper = torch.no_grad()(get_factor)
    return lambda u: u * helper(), partial(monkeypatch.setitem, globals(), "FACTOR")


def read_submodule(monkeypatch):
    model = torch.nn.Module()
    model.inner = torch.nn.Module()
    model.inner.factor = 1.0
    return lambda u: u * model.inner.factor, partial(setattr, model.inner, "factor")


def read_imported_module(monkeypatch):
    module = ModuleType("loss_config")
    module.factor = 1.0
    monkeypatch.setitem(sys.modules, "loss_config", module)

    def curve(u):
        from loss_config import factor

        return u * factor

    return curve, partial(setattr, module, "factor")


def read_context_variable(monkeypatch):
    factor = ContextVar("factor", default=1.0)
    return lambda u: u * factor.get(), factor.set


def read_environment(monkeypatch):
    return lambda u: u * float(os.environ.get("FACTOR", 1)), lambda value: monkeypatch.setenv("FACTOR", str(value))


@pytest.mark.parametrize(
    "make_curve",
    [
        read_global,
        read_global_in_helper,
        read_closure,
        read_nested_item,
        read_property,
        read_array_in_partial,
        read_attribute_by_string,
        read_global_under_decorator,
        read_submodule,
        read_imported_module,
        read_context_variable,
        read_environment,
    ],
)
def test_changed_value_takes_effect_with_one_warning(make_curve, monkeypatch):
    curve, set_factor = make_curve(monkeypatch)
    ioukit.register_kind("scaled", curve=curve)
    with warnings.catch_warnings(action="error"):
        assert [ioukit.iou(*PAIR, "scaled") for _ in range(2)] == [0.5, 0.5]
    set_factor(1.5)
    with pytest.warns(RuntimeWarning, match="'scaled' now runs on the slower backend 'eager'") as caught:
        assert [ioukit.iou(*pair, "scaled") for pair in (PAIR, PAIR.double())] == [0.75, 0.75]
    assert len(caught) == 1
    assert ioukit.nms(PAIR, [2, 1], 0.6, kind="scaled").tolist() == [0]
    ioukit.register_kind("scaled", curve=curve)
    with warnings.catch_warnings(action="error"):
        assert ioukit.iou(*PAIR, "scaled") == 0.75


def test_changed_value_takes_effect_under_torch_compile(monkeypatch):
    curve, set_factor = read_global(monkeypatch)
    ioukit.register_kind("scaled", curve=curve)
    compiled = torch.compile(lambda pair: ioukit.iou(*pair, "scaled"), backend="aot_eager", fullgraph=True)
    assert compiled(PAIR) == 0.5
    set_factor(1.5)
    with pytest.warns(RuntimeWarning, match="it reads FACTOR"):
        assert compiled(PAIR) == 0.75
