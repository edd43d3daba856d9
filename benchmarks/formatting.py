"""Formats the cells of the benchmark tables."""

COMPARISON_HEADER = "ioukit (µs)", "Peer", "Peer (µs)", "Speedup"
IN_OTHER_TABLE = "†"  # replaces a time that another table reports, so that the docs have one value for it

_TIMES = "\N{MULTIPLICATION SIGN}"
_FORMAT_SUFFIXES = {"xyxy": "", "cxcywh_rad": ", rotated", "polygon": ", quadrilaterals"}


def format_loss_name(kind, fmt):
    return f"`{kind}`" + _FORMAT_SUFFIXES.get(fmt, f", `{fmt}`")


def format_size(*lengths):
    return f" {_TIMES} ".join(f"{length:,}" for length in lengths)


def format_ratio(ratio):
    decimals = 2 if ratio < 3 else 1 if ratio < 100 else 0
    return f"{ratio:,.{decimals}f}{_TIMES}"


def format_microseconds(seconds):
    return f"{seconds * 1e6:,.0f}"


def format_comparison(seconds, peer_name, peer_seconds):
    """Return the cells under `COMPARISON_HEADER` for ioukit's time `seconds` and a peer's time `peer_seconds`."""
    speedup = format_ratio(peer_seconds / seconds)
    return format_microseconds(seconds), peer_name, format_microseconds(peer_seconds), speedup


def format_milliseconds(seconds):
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"
