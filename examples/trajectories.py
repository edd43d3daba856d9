"""Trains a small trajectory predictor on Argoverse 2's vehicles, with and without a collision loss.

The network predicts 3 s from 1 s of history of each vehicle and its nearest neighbors. It is evaluated by
leave-one-out cross-validation over the logs. A collision is a predicted trajectory that overlaps another at any step.
"""

from pathlib import Path
from typing import NamedTuple

import harness
import real_data
import torch
from torch import Tensor, nn

import ioukit
from ioukit.lab.common.optimize import create_adam_step

FRAME_STRIDE = 5  # 0.5 s between states, in logs recorded at 10 Hz
HISTORY_LENGTH, FUTURE_LENGTH = 3, 6  # in states; the history includes the current state
NEIGHBOR_COUNT = 4
MIN_VEHICLE_LENGTH = 3  # in meters
# Each collision loss's kind and its weight relative to the mean displacement in meters.
COLLISION_LOSSES = {"No collision loss": None} | {
    f"{kind}, weight {weight}": (kind, weight) for kind in ("MGIoU-", "depth") for weight in (1, 10)
}


class Scene(NamedTuple):
    """The agents at one frame. A batch has an additional leading dimension."""

    features: Tensor  # (agents, features)
    constant_velocity: Tensor  # (agents, FUTURE_LENGTH, 5): extrapolated boxes, in cxcywh_rad
    ground_truth: Tensor  # the same shape, with NaN where an agent has no annotation

    @property
    def mask(self) -> Tensor:
        """Whether each agent has ground truth at each future step."""
        return self.ground_truth[..., 0].isfinite()


def extract_scenes(log: Tensor) -> list[Scene]:
    """Return a scene per frame of `log`, with the vehicles that have a complete history and overlap no other."""
    boxes = log[..., [0, 1, 3, 4, 10]]
    boxes[..., :2] -= boxes[..., :2].nanmean((0, 1))  # city coordinates are too large for float32 features
    window_length, scenes = (HISTORY_LENGTH + FUTURE_LENGTH - 1) * FRAME_STRIDE + 1, []
    for start in range(boxes.shape[1] - window_length + 1):
        window = boxes[:, start : start + window_length : FRAME_STRIDE].float()
        window = window[(window[:, :HISTORY_LENGTH, 2] >= MIN_VEHICLE_LENGTH).all(1)]
        # Some ground-truth boxes already overlap, such as a truck and its trailer.
        depths = ioukit.collision_loss(window[:, HISTORY_LENGTH - 1], "depth", fmt="cxcywh_rad", reduction="none")
        window = window[depths == 0]
        if len(window) > 1:
            scenes.append(_create_scene(window[:, :HISTORY_LENGTH], window[:, HISTORY_LENGTH:]))
    return scenes


def _create_scene(history: Tensor, future: Tensor) -> Scene:
    current_boxes, positions = history[:, -1], torch.complex(history[..., 0], history[..., 1])
    position, velocity = positions[:, -1], positions[:, -1] - positions[:, -2]
    heading = (1j * current_boxes[:, 4]).exp()
    offsets = position - position[:, None]
    neighbors = offsets.abs().argsort(1)[:, torch.arange(1, NEIGHBOR_COUNT + 1).clamp(max=len(position) - 1)]
    offsets, relative_velocities = offsets.gather(1, neighbors), velocity[neighbors] - velocity[:, None]
    decay = (-offsets.abs() / 5).exp()  # without it, the network memorizes locations by their parked cars
    vectors = [velocity[:, None], positions.diff(n=2), offsets * decay, relative_velocities * decay]
    features = torch.view_as_real(torch.cat(vectors, 1) / heading[:, None]).flatten(1)  # in the vehicle's frame
    centers = torch.view_as_real(position[:, None] + velocity[:, None] * torch.arange(1, FUTURE_LENGTH + 1))
    constant_velocity = torch.cat([centers, current_boxes[:, None, 2:].expand(-1, FUTURE_LENGTH, -1)], 2)
    return Scene(features, constant_velocity, future)


def collate_scenes(scenes: list[Scene]) -> Scene:
    """Return `scenes` as one batch. Missing agents are padded with NaN, which `Scene.mask` excludes."""
    fields = zip(*scenes, strict=True)
    return Scene(*(nn.utils.rnn.pad_sequence(list(tensors), True, torch.nan) for tensors in fields))


def predict_boxes(network: nn.Module, batch: Scene) -> Tensor:
    """Return the constant-velocity boxes of `batch`, plus the longitudinal, lateral and yaw offsets from `network`."""
    offsets = network(batch.features.nan_to_num()).unflatten(-1, (FUTURE_LENGTH, 3))
    longitudinal, lateral, yaw_offset = offsets.unbind(-1)
    x, y, length, width, yaw = batch.constant_velocity.nan_to_num().unbind(-1)
    x, y = x + longitudinal * yaw.cos() - lateral * yaw.sin(), y + longitudinal * yaw.sin() + lateral * yaw.cos()
    return torch.stack([x, y, length, width, yaw + yaw_offset / 10], -1)


def compute_collision_loss(boxes: Tensor, batch: Scene, kind: str, reduction: str) -> Tensor:
    """Return the collision loss of the predicted `boxes`, over the agents of `batch` that have ground truth."""
    return ioukit.collision_loss(boxes, kind, fmt="cxcywh_rad", dim=1, mask=batch.mask, reduction=reduction)


def train_network(dataset: Scene, collision_term: tuple[str, float] | None, step_count: int) -> nn.Module:
    """Return a network trained on `dataset`. `collision_term` is a collision loss's kind and weight, or None."""
    network = harness.create_mlp(dataset.features.shape[-1], FUTURE_LENGTH * 3)
    apply_step = create_adam_step(network.parameters(), 0.003, step_count)
    for _ in range(step_count):
        indices = torch.randint(len(dataset.features), (8,))
        batch = Scene(*(tensor[indices] for tensor in dataset))
        pred = predict_boxes(network, batch)
        error = (pred - batch.ground_truth)[batch.mask]
        loss = error[:, :2].norm(dim=1).mean() + error[:, 4].sin().abs().mean()
        if collision_term:
            kind, weight = collision_term
            loss = loss + weight * compute_collision_loss(pred, batch, kind, "sum") / len(error)
        apply_step(loss)
    return network


def compute_metrics(predictions: list[Tensor], test_sets: list[Scene]) -> dict[str, float]:
    """Return the collision count and the average and final displacement errors of `predictions` on `test_sets`."""
    collision_count, displacements = 0, []
    for pred, test_set in zip(predictions, test_sets, strict=True):
        collision_count += int((compute_collision_loss(pred, test_set, "depth", "none") > 0).any(-1).sum())
        displacements.append((pred - test_set.ground_truth)[..., :2].norm(dim=-1).flatten(0, 1))
    errors = torch.cat(displacements)
    return {"Collisions": collision_count, "ADE, m": errors.nanmean().item(), "FDE, m": errors[:, -1].nanmean().item()}


def main(data_directory: Path, seed_count: int, step_count: int) -> None:
    logs = [scenes for log in real_data.read_argoverse_logs(data_directory) if (scenes := extract_scenes(log))]
    if len(logs) < 2:
        raise ValueError(f"at least 2 logs with over 4 s of vehicles are required; {data_directory} has {len(logs)}")
    test_sets = [collate_scenes(log) for log in logs]
    train_sets = [collate_scenes([scene for log in logs if log is not test_log for scene in log]) for test_log in logs]
    baselines = {
        "Ground truth": [test_set.ground_truth for test_set in test_sets],
        "Constant velocity": [test_set.constant_velocity for test_set in test_sets],
    }

    def run_trial(name: str) -> dict[str, float]:
        if name in baselines:
            test_predictions = train_predictions = baselines[name]
        else:
            networks = [train_network(train_set, COLLISION_LOSSES[name], step_count) for train_set in train_sets]
            # Log i is held out from network i, and is in the training set of network i - 1.
            test_predictions = [predict_boxes(networks[i], log).detach() for i, log in enumerate(test_sets)]
            train_predictions = [predict_boxes(networks[i - 1], log).detach() for i, log in enumerate(test_sets)]
        train_collisions = compute_metrics(train_predictions, test_sets)["Collisions"]
        return compute_metrics(test_predictions, test_sets) | {"Collisions on training logs": train_collisions}

    trajectory_count = sum(int(test_set.mask.any(-1).sum()) for test_set in test_sets)
    title = f"{trajectory_count:,} trajectories of {len(logs)} logs, leave-one-out"
    harness.print_comparison(title, [*baselines, *COLLISION_LOSSES], run_trial, seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=5, step_count=600)
