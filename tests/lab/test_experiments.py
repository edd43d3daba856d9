"""The Python API of `curves`, `fit`, `correlate` and `read_pairs`."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ioukit.lab.experiments import correlate, curves, fit, read_pairs
from ioukit.lab.experiments.landscapes import IOUS
from ioukit.lab.plots.outlines import compute_outlines
from testing.generators import AXIS_ALIGNED_FORMATS, NONBOX_FORMATS, ROTATED_FORMATS
from testing.references import exact, projections

FORMATS = AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + NONBOX_FORMATS


@pytest.mark.parametrize(("n", "fmt"), [(-0.9, None), (0, "polygon"), (15, "box3d")])
def test_n_iou_curve_and_gradient_match_closed_form(n, fmt):
    (landscape,) = curves(f"n-iou:n={n}", fmt=fmt).landscapes
    assert_close(landscape.values, (1 - IOUS) / (1 + n * IOUS))
    assert_close(landscape.gradient, -(1 + n) / (1 + n * IOUS) ** 2)


def test_heatmap_rows_match_reference_iou():
    tables = curves("iou,ciou").tables()
    assert list(tables["angle"]) == ["degrees", "log2_aspect", "iou"]  # CIoU supports only axis-aligned boxes
    for name, create_box in {
        "position": lambda x, y: [x, y, 2, 1, 0],
        "size": lambda w, h: [0, 0, w, h, 0],
        "angle": lambda degrees, k: [0, 0, (2 * 2**k) ** 0.5, (2 / 2**k) ** 0.5, math.radians(degrees)],
    }.items():
        for first, second, loss, *_ in torch.stack(list(tables[name].values()), 1)[::331].tolist():
            expected_iou = exact.iou(create_box(first, second), [0, 0, 2, 1, 0], "cxcywh_rad")
            assert 1 - loss == pytest.approx(expected_iou, abs=1e-9)


def test_pair_scene_matches_paper_losses_and_first_update():
    descents = fit(steps=1).descents
    assert list(descents) == [
        *["iou", "giou", "diou", "ciou", "siou", "wiou-v1", "diag-iou", "miou", "dice", "alpha-ciou"],
        *["n-ciou:n=1", "n-ciou:n=5", "n-ciou:n=9"],
    ]
    assert descents["alpha-ciou"].loss.options == {"penalty_alpha": 1}
    # The intersection is 1 x 0.4 and the union 7.2.
    iou_gradient = np.array([0, -7.6, -0.4 * 3, 7.6 / 2 - 0.4 * 2.2]) / 7.2**2
    expected = [10.5, 11.6, 2.2, 3] + 0.1 * (2 - 0.4 / 7.2) * iou_gradient
    assert descents["iou"].trajectory[1].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fmt", "update", "angle"),
    [("cxcywh", "gradient", []), ("cxcywh", "published", []), ("cxcywh_deg", "gradient", [20])],
)
def test_descent_is_scale_invariant(fmt, update, angle):
    def compute_ious(scale):
        start = [0.3 * scale, 0.4 * scale, 2 * scale, 1.5 * scale, *angle]
        target = [0, 0, scale, 3 * scale, *[0] * len(angle)]
        kind = "ciou" if fmt == "cxcywh" else "mgiou"
        return fit(kind, fmt=fmt, pair=(start, target), update=update, steps=8).descents[kind].metric_values

    expected = compute_ious(1)
    assert expected[-1] > expected[0]
    assert_close(compute_ious(640), expected, atol=1e-5, rtol=0)


def test_mgiou_loss_decreases_in_every_format():
    descents = fit(scene="shapes", steps=12).descents.values()
    assert sorted(descent.fmt for descent in descents) == sorted(FORMATS)
    for descent in descents:
        assert descent.loss_values[-1] < 0.9 * descent.loss_values[0]
        assert compute_outlines(descent.trajectory, descent.fmt).isfinite().all()


def test_tangle_scene_starts_self_intersecting():
    (descent,) = fit("mgiou+", steps=20).descents.values()
    edges = torch.view_as_complex(descent.trajectory[0].roll(-1, 0) - descent.trajectory[0])
    assert (edges.conj() * edges.roll(-1)).imag.sign().sum() == 0  # two left turns and two right
    assert descent.loss_values[-1] < descent.loss_values[0] / 2


def test_crowd_scene_separates_shapes_without_shrinking_them():
    (descent,) = fit("depth", steps=40).descents.values()
    assert_close(descent.trajectory[-1, :, 2:], descent.trajectory[0, :, 2:])
    assert descent.loss_values[-1] < descent.loss_values[0] / 5
    shapes = [projections.Shape(box, "cxcywh_rad") for box in descent.trajectory[-1].numpy()]
    collision_mask = [
        any(projections.compute_collision_loss(a, b, "depth") > 0 for b in shapes if b is not a) for a in shapes
    ]
    assert descent.metric_values[-1] == sum(collision_mask)


def test_ellipse_and_ellipsoid_outlines_have_correct_size():
    ellipse = compute_outlines(torch.tensor([1, 2, 6, 2, math.pi / 2], dtype=torch.float64), "ellipse")
    assert ellipse.amin((0, 1)).tolist() == pytest.approx([0, -1])
    assert ellipse.amax((0, 1)).tolist() == pytest.approx([2, 5])
    sphere = compute_outlines(torch.tensor([0, 0, 0, 4, 4, 4, 1, 2, 3, 4], dtype=torch.float64), "ellipsoid")
    assert sphere[0].norm(dim=1).tolist() == pytest.approx([2] * sphere.shape[1])


def test_random_pairs_cover_iou_range_in_every_format():
    result = correlate("mgiou,n-iou", count=200)
    assert set(result.summary()["mgiou"]) == set(FORMATS) - {"ellipse", "ellipsoid", "polyhedron"}
    for scatter in result.scatters:
        assert np.histogram(scatter.exact_iou, 4, (0, 1))[0].min() >= 10
        assert (scatter.metrics["kendall"] > 0.9999) == (scatter.loss.kind == "n-iou")


def test_correlation_of_supplied_pairs_matches_manual_calculation():
    pred, target = [[0, 0, 1, 1], [0, 0, 4, 1], [0, 0, 1.5, 1], [9, 0, 10, 1]], [0, 0, 3, 1]
    summary = correlate("iof,wiou-v3:delta=2", pairs=(pred, target), fmt="xyxy").summary()
    # IoU is 1/3, 3/4, 1/2, 0 and IoF is 1, 3/4, 1, 0: three concordant pairs, two discordant, and one tie.
    assert summary["iof"]["xyxy"] == pytest.approx(
        {
            "spearman": np.corrcoef([2, 4, 3, 1], [3.5, 2, 3.5, 1])[0, 1],
            "kendall": (3 - 2) / math.sqrt(6 * 5),
            "pearson": np.corrcoef([1 / 3, 3 / 4, 1 / 2, 0], [1, 3 / 4, 1, 0])[0, 1],
            "spearman_overlapping": np.corrcoef([1, 3, 2], [2.5, 1, 2.5])[0, 1],
            "mean_gap": (2 / 3 + 1 / 2) / 4,
        }
    )
    assert summary["wiou-v3:delta=2"]["xyxy"]["mean_gap"] == 0


def test_correlate_rejects_pairs_in_wrong_format():
    with pytest.raises(ValueError, match="read as xyxy, most targets are empty"):
        correlate(pairs=([[90, 90, 5, 5]] * 2, [[91, 90, 5, 6]] * 2), fmt="xyxy")


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=12, max_size=12), min_size=1, max_size=3),
    st.sampled_from([",", ", ", ";", "\t", " ", "   ", '","']),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n,,,\n"]),
    st.sampled_from(["", "\ufeff", "Pairs of 2024\n\nX1,Y1\n-,-\n", "# 1 2 3\n", "0,1,2,3,4,5,6,7,8,9,10,11\n"]),
)
def test_read_pairs_accepts_csv_dialects(tmp_path_factory, rows, separator, newline, header):
    path, quote = tmp_path_factory.getbasetemp() / "pairs.csv", '"' * ('"' in separator)
    lines = (quote + separator.join(map(str, row)) + quote + newline for row in rows)
    path.write_bytes((header + "".join(lines)).encode())
    pred, target = read_pairs(path, "polygon")
    assert pred.shape[1:] == (3, 2)
    assert torch.cat([pred, target], 1).flatten(1).tolist() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x1,y1\n", "contains no pairs"),
        (b"0,0,1,1,0,0,2,2\n\n0,0,1,1,0,0,2\n", "line 3 has 7 numbers, but a pair in xyxy needs 8"),
        (b"0,0,1,1,0,0,2,2\nx,y,x,y,x,y,x,y\n", "line 2: 'x' is not a finite number"),
        (b"0,5;0,5;1,5;1,5;0,5;0,5;2,5;2,5\n", "line 1: '0,5' is not a finite number written as 1234.5"),
        (b"nan,nan,nan,nan,0,0,2,2\n", "line 1: 'nan'"),
        (b"0,0,1,1,0,0,2,2\n#DIV/0!,0,1,1,0,0,2,2\n", "line 2: '#DIV/0!'"),
        (b"N/A,N/A,N/A,N/A,0,0,2,2\n0,0,1,1,0,0,2,2\n", "line 1: 'N/A'"),
        ("0,0,1,1,0,0,2,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_pairs_reports_line_and_cause(content, message, tmp_path):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / "pairs.csv", "xyxy")
