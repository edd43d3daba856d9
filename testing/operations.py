"""Each element-wise operation that a custom kind may use."""

import torch
from torch.nn import functional

import ioukit


def register_elementwise_kind(function):
    """Register `function(pair.dx, pair.dy)` as the similarity of the kind "custom". Both arguments take either sign."""
    ioukit.register_kind("custom", similarity=lambda pair: function(pair.dx, pair.dy))


def apply_in_place_operations(x, y):
    z = x * y
    z += x
    return z.mul_(2).clamp_(max=0.3)


ELEMENTWISE_OPERATIONS = {
    "arithmetic": lambda x, y: torch.add(x, y, alpha=2) * torch.sub(x, y, alpha=3) + (1 - x) / (4 + y.square()),
    "powers": lambda x, y: x**3 + (y + 5) ** -2 + x.abs() ** 0.7 + 2**y + (x + 5) ** y + (y + 5).rsqrt(),
    "rounding": lambda x, y: (x.floor() + y.ceil() + (x * 3).round() + y.sign() + x.trunc()) * x,
    "clamps": lambda x, y: x.clamp(-0.2, 0.3) + x.clamp_min(y) + y.clamp_max(0.1) + torch.min(x, y) + y.relu(),
    "logic": lambda x, y: x.masked_fill(torch.logical_or(x > y, ~(y < 0) & x.isfinite()), 2) + ((x >= 0) + (y > 0)) * y,
    "exponentials": lambda x, y: x.exp() + (y + 5).log() + x.abs().log1p() + y.expm1() + (x + 5).log2(),
    "trigonometry": lambda x, y: x.sin() * y.cos() + (x / 4).tan() + torch.atan2(y, x) + x.atan() + torch.hypot(x, y),
    "inverse trigonometry": lambda x, y: (x / 5).asin() + (y / 5).acos(),
    "activations": lambda x, y: x.tanh() + y.sigmoid() + functional.softplus(x * 20) + torch.lerp(x, y, 0.3),
    "in place": apply_in_place_operations,
    "casts": lambda x, y: (x.double() ** 2).to(y.dtype) + (y * 4).long().abs() + (x > 0).int() * 2,
    "constant": lambda x, y: torch.ones_like(x),
}
