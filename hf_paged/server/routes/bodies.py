"""Checking a JSON body against its schema."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationError, model_validator

from hf_paged.chat.constraints import format_grammar
from hf_paged.server.errors import invalid
from hf_paged.server.workers import SMALL_BYTES, Workers

Item = TypeVar("Item")
# Validation stops at a list's first bad item, or a huge list would build an error for every item.
Many = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Positive = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]
Penalty = Annotated[StrictFloat, Field(ge=-2, le=2)]
# Past these bounds float32 scores would overflow.
Temperature = Annotated[StrictFloat, Field(ge=0, le=10_000)]
RepetitionPenalty = Annotated[StrictFloat, Field(ge=0.0001, le=10_000)]


class Body(BaseModel):
    """Unknown keys are ignored, and null is the same as leaving a key out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("it must be a JSON object")
        cls.check_unknown(data)
        return {key: data[key] for key in _keys(cls) if data.get(key) is not None}

    @classmethod
    def check_unknown(cls, data: dict[str, Any]) -> None:
        """Refuses those of the other keys that must not be ignored."""


@cache
def _keys(body: type[Body]) -> list[str]:
    return [field.alias or name for name, field in body.model_fields.items()]


class Grammar(Body):
    type: Literal["regex", "json", "json_object", "json_schema"]
    value: Any

    def in_notation(self, name: str) -> str | None:
        return format_grammar({"type": "json" if self.type == "json_object" else self.type, "value": self.value}, name)


Parsed = TypeVar("Parsed", bound=Body)


@dataclass(frozen=True)
class Payload:
    """JSON that has not been checked yet."""

    data: Any
    num_bytes: int
    readers: Workers

    async def parse(self, schema: type[Parsed]) -> Parsed:
        return await self.work_on(_parse, schema, self.data)

    async def work_on(self, work: Callable[..., Item], *arguments: Any) -> Item:
        """For work that grows with the body. A small one's is done at once, which is quicker than waking a thread."""
        return work(*arguments) if self.num_bytes <= SMALL_BYTES else await self.readers.run(work, *arguments)


def _parse(schema: type[Parsed], data: Any) -> Parsed:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
    # pydantic reports an error for each member of a union. The deepest one is most likely what the client meant.
    path, fault = max(((_path(data, fault), fault) for fault in faults), key=lambda pair: len(pair[0]))
    message = fault["msg"].removeprefix("Value error, ")
    raise invalid(f"`{'.'.join(path)[:200] or 'body'}`: {message[0].lower()}{message[1:]}")


def _path(data: Any, fault: Any) -> list[str]:
    """The fault's location in the client's own keys, without pydantic's names for the members of unions."""
    path = []
    for step in fault["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            path.append(str(step))
            data = data[step]
    if fault["type"] == "missing" and path[-1:] != [fault["loc"][-1]]:
        path.append(fault["loc"][-1])
    return path
