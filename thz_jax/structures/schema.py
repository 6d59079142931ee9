"""The pydantic base class of all settings and stored records, and the formatting of its validation errors."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

StoredType = Literal["float32", "float16", "int8"]
"""The dtype of the weights in a model file."""
Fraction = Annotated[float, Field(ge=0, le=1)]


class Schema(BaseModel):
    """An immutable model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def format_validation_error(error: ValidationError, max_errors: int = 20) -> str:
    """Returns an indented line for each of the first `max_errors` invalid fields, each preceded by a newline."""
    lines = []
    for details in error.errors()[:max_errors]:
        field_path = ".".join(map(str, details["loc"]))
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "extra_forbidden":
            message = "there is no such field"
        elif isinstance(details["input"], str | int | float):
            message += f" (got {details['input']!r:.60})"
        lines.append(f"{field_path}: {message}" if field_path else message)
    if error.error_count() > max_errors:
        lines.append(f"and {error.error_count() - max_errors} more")
    return "".join(f"\n  {line}" for line in lines)
