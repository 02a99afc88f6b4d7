"""What all results have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

if TYPE_CHECKING:
    import pandas as pd


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, arbitrary_types_allowed=True)


class ResultWithNotes(Result):
    notes: SkipValidation[Sequence[str]] = Field((), exclude=True, repr=False)
    """Not public: the `warnings` with their kinds, which the public list of plain text drops."""


def frame_of(rows: Sequence[Result], row_type: type[Result]) -> "pd.DataFrame":
    import pandas as pd

    public = (name for name, field in row_type.model_fields.items() if not field.exclude)
    columns = [name for name in public if name != "tiers"]  # Not one value a row.
    return pd.DataFrame([row.model_dump(mode="json") for row in rows], columns=columns)
