"""Pydantic models with most of what its schemas can hold."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

import pydantic


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: Annotated[float, pydantic.Field(gt=0, le=9)]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


class Garden(pydantic.BaseModel):
    tree: Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]
    either: Leaf | Colour | int | None
    counts: dict[Colour, int]
    pair: tuple[bool, Annotated[str, pydantic.Field(min_length=9, max_length=30)]]
    day: datetime.date
    key: uuid.UUID
    code: Annotated[str, pydantic.Field(pattern=r"^[a-z]+@[a-z]+\.org$")]
    notes: dict[str, list[str]] = {}
