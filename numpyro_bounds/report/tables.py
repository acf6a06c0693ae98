"""Tables as plain text and as HTML. Every cell is text, whatever it contains."""

import html
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 60
ENDS = ("lower", "upper", "ci_lower", "ci_upper")
Columns = Mapping[str, Any]


def digits_apart(values: Any, least: int = 4) -> int:
    """Enough significant digits to tell apart values that share a large offset."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    spread, size = (np.ptp(finite), np.abs(finite).max()) if len(finite) else (0.0, 0.0)
    return max(least, int(np.ceil(np.log10(size / spread))) + 2) if spread > 1e-12 * size else least


def frame(columns: Columns) -> "pd.DataFrame":
    import pandas as pd  # takes a third of a second, so only on first use

    return pd.DataFrame(columns)


def _formatted(columns: Columns) -> "pd.DataFrame":
    table = frame(columns)
    ends = table.filter(ENDS).to_numpy()
    for name in table.select_dtypes(float):
        digits = digits_apart(ends if name in ENDS else table[name])
        table[name] = (table[name] + 0.0).map(f"{{:.{digits}g}}".format)
    return table


def as_text(columns: Columns) -> str:
    return str(_formatted(columns).to_string(index=False, max_rows=MOST_ROWS))


def as_html(title: str, columns: Columns, lines: Sequence[str] = ()) -> str:
    items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
    table = _formatted(columns).to_html(index=False, max_rows=MOST_ROWS, border=0)
    page = f"<p><b>{html.escape(title)}</b></p>{table}<ul>{items}</ul>"
    # Notebooks typeset whatever stands between two dollar signs in the same element.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page.replace("$", "<span>$</span>")}</div>'
