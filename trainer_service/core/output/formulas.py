"""Keeping a spreadsheet from taking a name in a CSV file for a formula."""

import re

# A cell may also begin inside a name: many countries' spreadsheets split a line at semicolons, and
# then do not see the quotation marks that protect a comma.
_FORMULA = re.compile(r"""(^|[;,])(?=['"\s]*[=+@-])""")
_ESCAPED = re.compile(r"""(^|[;,])'(?=['"\s]*[=+@-])""")


def escape_formulas(name: str) -> str:
    """Put an apostrophe before each part of a name that a spreadsheet would evaluate."""
    return _FORMULA.sub(r"\1'", name)


def unescape_formulas(cell: str) -> str:
    return _ESCAPED.sub(r"\1", cell)
