"""Each axis-aligned loss as published, without guards. Correct for valid `xyxy` boxes in general position."""

import math

import torch


class PublishedLosses:
    """Has one method per kind, named after it, which returns the per-pair losses.

    As in the papers, `u` is the IoU, `rho2` the squared distance between the centers, and `c2` the enclosure's squared
    diagonal. `r_g`, `r_d` and `r_v` are the penalty terms that GIoU, DIoU and CIoU introduce.
    """

    def __init__(self, pred, target):
        self.pred, self.target = pred, target
        self.size, self.target_size = pred[:, 2:] - pred[:, :2], target[:, 2:] - target[:, :2]
        self.offset = (pred[:, :2] + pred[:, 2:] - target[:, :2] - target[:, 2:]) / 2
        self.span = torch.max(pred[:, 2:], target[:, 2:]) - torch.min(pred[:, :2], target[:, :2])
        self.signed_overlap = torch.min(pred[:, 2:], target[:, 2:]) - torch.max(pred[:, :2], target[:, :2])
        self.area, self.target_area = self.size.prod(1), self.target_size.prod(1)
        self.intersection = self.signed_overlap.clamp(min=0).prod(1)
        self.union = self.area + self.target_area - self.intersection
        self.u = self.intersection / self.union
        self.rho2, self.c2 = self.offset.square().sum(1), self.span.square().sum(1)
        self.r_g, self.r_d = 1 - self.union / self.span.prod(1), self.rho2 / self.c2
        angles = [torch.atan(size[:, 0] / size[:, 1]) for size in (self.size, self.target_size)]
        v = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2
        self.r_v = (v / (1 - self.u + v)).detach() * v
        self.omega = (self.size - self.target_size).abs() / torch.max(self.size, self.target_size)

    def __getitem__(self, kind):
        return getattr(self, kind.replace("-", "_"))

    def iou(self, mode="linear"):
        return {"linear": 1 - self.u, "square": 1 - self.u**2, "log": -self.u.clamp(min=1e-6).log()}[mode]

    def iof(self):
        return 1 - self.intersection / self.area

    def ios(self):
        return 1 - self.intersection / torch.min(self.area, self.target_area)

    def dice(self):
        return 1 - 2 * self.intersection / (self.area + self.target_area)

    def tversky(self, alpha=0.5, beta=0.5):
        excess, missed = self.area - self.intersection, self.target_area - self.intersection
        return 1 - self.intersection / (self.intersection + alpha * excess + beta * missed)

    def n_iou(self, n=9):
        return 1 - (1 + n) * self.intersection / (self.union + n * self.intersection)

    def riou(self, beta=0.95):
        c = beta**2 / (2 * beta - 1)
        b = 1 / (1 + 1 / (2 * (c - 1)) + c * math.log(1 - 1 / c))
        return 1 - (b / (c - 1) * self.u**2 / 2 + b * self.u + b * c * ((c - self.u).log() - math.log(c)))

    def giou(self):
        return 1 - self.u + self.r_g

    def diou(self):
        return 1 - self.u + self.r_d

    def ciou(self, journal=False):
        return self.diou() + self.r_v * (self.u > 0.5 if journal else 1)

    def n_giou(self, n=9):
        return self.n_iou(n) + self.r_g

    def n_diou(self, n=9):
        return self.n_iou(n) + self.r_d

    def n_ciou(self, n=9):
        return self.n_diou(n) + self.r_v

    def eiou(self):
        return self.diou() + ((self.size - self.target_size) / self.span).square().sum(1)

    def focal_eiou(self, gamma=0.5):
        return self.u.detach() ** gamma * self.eiou()

    def biou(self, gamma_x=1, gamma_y=1):
        center_term = gamma_x * self.offset[:, 0] ** 2 + gamma_y * self.offset[:, 1] ** 2
        return 1 - self.u + (center_term + (self.pred - self.target).square().sum(1)) / self.c2

    def diag_iou(self):
        lengths = self.size.norm(dim=1) * self.target_size.norm(dim=1)
        return self.diou() + (self.size - self.target_size).square().sum(1) / lengths

    def miou(self):
        return 1 - self.u + self.rho2 / self.c2.detach() + self.r_v + (self.offset.abs() / self.span.detach()).sum(1)

    def mpdiou(self, image_size):
        return 1 - self.u + (self.pred - self.target).square().sum(1) / math.hypot(*image_size) ** 2

    def siou(self, theta=4):
        angle_cost = torch.sin(2 * torch.asin(self.offset.abs().amin(1) / self.rho2.sqrt()))
        distance = (1 - torch.exp(-(2 - angle_cost[:, None]) * (self.offset / self.span) ** 2)).sum(1)
        return 1 - self.u + (distance + ((1 - torch.exp(-self.omega)) ** theta).sum(1)) / 2

    def shape_iou(self, scale=0):
        weights = (2 * self.target_size**scale / (self.target_size**scale).sum(1, keepdim=True)).flip(1)
        shape = ((1 - torch.exp(-weights * self.omega)) ** 4).sum(1)
        return 1 - self.u + (weights * self.offset**2).sum(1) / self.c2 + shape / 2

    def ggiou(self, alpha, beta):
        gaussian = torch.exp(-(self.offset / (beta * self.signed_overlap)).square().sum(1) * alpha / 2)
        return 1 - self._raise_iou(1 - alpha) * gaussian

    def nwd(self, constant=12.8):
        return 1 - torch.exp(-(self.rho2 + (self.size - self.target_size).square().sum(1) / 4).sqrt() / constant)

    def alpha_iou(self, alpha=3):
        return 1 - self._raise_iou(alpha)

    def alpha_giou(self, alpha=3):
        return self.alpha_iou(alpha) + self.r_g**alpha

    def alpha_diou(self, alpha=3):
        return self.alpha_iou(alpha) + self.r_d**alpha

    def alpha_ciou(self, alpha=3, penalty_alpha=None):
        return self.alpha_iou(alpha) + self.r_d ** (penalty_alpha or alpha) + self.r_v ** (penalty_alpha or alpha)

    def wiou_v1(self):
        return torch.exp(self.rho2 / self.c2.detach()) * (1 - self.u)

    def wiou_v2(self, gamma=0.5, mean=1):
        return ((1 - self.u.detach()) / mean) ** gamma * self.wiou_v1()

    def wiou_v3(self, alpha=1.9, delta=3, mean=1):
        beta = (1 - self.u.detach()) / mean
        return beta / (delta * alpha ** (beta - delta)) * self.wiou_v1()

    def piou(self):
        return 2 - self.u - torch.exp(-(self._compute_edge_error() ** 2))

    def piou_v2(self, lam=1.3):
        z = lam * torch.exp(-self._compute_edge_error())
        return 3 * z * torch.exp(-(z**2)) * self.piou()

    def mgiou(self):
        return (1 - (self.signed_overlap / self.span).mean(1)) / 2

    def _compute_edge_error(self):
        return ((self.pred - self.target).abs() / self.target_size.repeat(1, 2)).mean(1)

    def _raise_iou(self, exponent):
        return torch.where(self.u > 0, self.u.clamp(min=1e-300) ** exponent, 0)
