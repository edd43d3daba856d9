"""Parsing of kinds with options."""

import pytest

from ioukit.lab.common.loss_spec import parse_losses, parse_options


def test_parse_losses_reads_kinds_options_and_titles():
    losses = parse_losses(" CIoU:journal=true , mpdiou:image_size=(640, 480),iou:mode=log:n=-0.5,mgiou+,mgiou+,")
    assert [(loss.kind, loss.options) for loss in losses] == [
        ("ciou", {"journal": True}),
        ("mpdiou", {"image_size": (640, 480)}),
        ("iou", {"mode": "log", "n": -0.5}),
        ("mgiou+", {}),
    ]
    assert [loss.title for loss in parse_losses("n-ciou:n=5,wiou-v3,kld")] == ["N-CIoU (n = 5)", "Wise-IoU v3", "KLD"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("['Car','Van']", ["Car", "Van"]),
        ("[True,False]", [True, False]),
        ("[TRUE,false,none]", [True, False, None]),
        ("'True'", "True"),
        ("AdamW", "AdamW"),
        ("driver's", "driver's"),
        ("{'N':5,'mode':'Log'}", {"N": 5, "mode": "Log"}),
        ("[(1,2),(3,4)]", [(1, 2), (3, 4)]),
        ("'A:b,(c'", "A:b,(c"),
        ("{[1]}", "{[1]}"),
        ("1E-3", 0.001),
    ],
)
def test_option_values_are_parsed_as_python_literals(text, expected):
    assert parse_options([f"value={text}"]) == {"value": expected}
    losses = parse_losses(f"ciou:value={text}:n=2,giou:name='B'")
    assert [loss.options for loss in losses] == [{"value": expected, "n": 2}, {"name": "B"}]
