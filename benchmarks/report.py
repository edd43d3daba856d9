"""Prints Markdown tables as they are measured, and writes them into a page of the docs."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def write_report(introduction, tables, page=None, section=None):
    """Print `introduction` and `tables`, and write them into `page`, a path relative to `docs/`, if there is one.

    Each table is a generator function that yields its rows, the header first. Its docstring is its heading.
    The text replaces the lines between the markers of `section`, or without one, all lines below the page's marker.
    """
    if page:
        _split_page(page, section)  # fails before the measurements if a marker is missing
    text = ""
    for line in _generate_lines(introduction, tables):
        print(line, flush=True)
        text += line + "\n"
    if page:
        prefix, suffix = _split_page(page, section)
        (DOCS / page).write_text(prefix + text + suffix, "utf-8")


def _split_page(page, section):
    """Return the text of `page` before and after its generated lines."""
    start_marker = f"<!-- begin {section} -->\n" if section else "writes everything below -->\n"
    end_marker = f"\n<!-- end {section} -->\n"
    text = (DOCS / page).read_text("utf-8")
    if start_marker not in text or (section and end_marker not in text):
        expected = f"{start_marker.strip()!r} and {end_marker.strip()!r}" if section else repr(start_marker.strip())
        raise ValueError(f"docs/{page} must contain {expected}")
    prefix = text[: text.index(start_marker)] + start_marker
    return prefix, text[text.index(end_marker) :] if section else ""


def _generate_lines(introduction, tables):
    yield f"\n{introduction}"
    for table in tables:
        yield f"\n### {getattr(table, 'func', table).__doc__}\n"
        for row_index, row in enumerate(table()):
            yield f"| {' | '.join(row)} |"
            if row_index == 0:
                yield "|---" + "|--:" * (len(row) - 1) + "|"
