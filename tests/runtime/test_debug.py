"""`IOUKIT_DEBUG=ir` prints each kernel's IR and generated code."""

import pytest

import ioukit
from testing.fixtures.doc_pages import read_code_blocks
from testing.processes import run_doc_examples

PAIR = [0, 0, 1, 1], [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("name", "title", "definition"),
    [
        ("numba", "LLVM module", "define void"),
        pytest.param("triton", "Triton source", "def ioukit_kernel", marks=pytest.mark.interpreted),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_listings_are_printed_once_per_kernel(name, title, definition, monkeypatch, capsys):
    monkeypatch.setenv("IOUKIT_DEBUG", "ir")
    ioukit.register_kind("scaled", curve=lambda u: u * 0.375)
    with ioukit.backend(name):
        assert [ioukit.iou(*PAIR, "scaled") for _ in range(2)] == [0.1875] * 2
    _, listings = capsys.readouterr().err.split("=== IR of 'scaled' on 'xyxy'")
    graph, code = listings.split(f"=== {title} of 'scaled' on 'xyxy'")
    assert "0.375" in graph
    assert definition in code


def test_unknown_value_raises(monkeypatch):
    monkeypatch.setenv("IOUKIT_DEBUG", "1")
    ioukit.register_kind("squared", curve=lambda u: u * u)
    with pytest.raises(ValueError, match=r"IOUKIT_DEBUG '1'.*ir"):
        ioukit.iou(*PAIR, "squared")


def test_architecture_page_shows_the_current_ir(monkeypatch, capsys):
    monkeypatch.setenv("IOUKIT_DEBUG", "ir")
    run_doc_examples("docs/architecture.md")
    assert read_code_blocks("docs/architecture.md", "text")[0] in capsys.readouterr().err
