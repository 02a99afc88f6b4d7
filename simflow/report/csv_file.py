"""Tables as CSV files."""

from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def spreadsheet_text(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def write_csv(table: "pd.DataFrame", file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.copy(deep=False)
    for name in table.select_dtypes(exclude="number"):
        text = table[name].astype(str)
        table[name] = text.map({each: spreadsheet_text(each) for each in text.dropna().unique()})
    if "bytes" in table and not (table["bytes"] % 1).any():
        table["bytes"] = table["bytes"].astype("int64")
    table.to_csv(file, index=False, lineterminator="\n")
