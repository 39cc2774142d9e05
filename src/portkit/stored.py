"""Defines the base classes of portkit's JSON and TOML files, whose format number and schema are checked on reading."""

import difflib
import json
import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, StringConstraints, ValidationError

from portkit.checks import Check
from portkit.errors import InputError
from portkit.system.text import parse_object, read_text
from portkit.system.workspace import write_atomically

Commit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class _StoredCheck(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    result: str
    reason: str = ""


def _read_checks(value: Any) -> dict[str, Check]:
    if not isinstance(value, dict):
        raise ValueError("it must be an object")
    raw = {name: each.stored() if isinstance(each, Check) else each for name, each in value.items()}
    stored = {name: _StoredCheck.model_validate(each) for name, each in raw.items()}
    return {name: Check(name, each.result, detail=each.reason) for name, each in stored.items()}


def _write_checks(checks: dict[str, Check]) -> dict[str, dict[str, str]]:
    return {name: check.stored() for name, check in checks.items()}


Checks = Annotated[dict[str, Check], BeforeValidator(_read_checks), PlainSerializer(_write_checks)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class Stored(Record):
    FORMAT: ClassVar[int] = 1
    INDENT: ClassVar[int | None] = 2

    format: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        try:
            document = tomllib.loads(text) if path.suffix == ".toml" else parse_object(text, str(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. Fix it.") from error
        number = document.get("format")
        if isinstance(number, bool) or not isinstance(number, (int, float)) or not number >= 1:
            raise InputError(f"{path} needs its format number: the key `format`, with the value {cls.FORMAT}.")
        if number > cls.FORMAT:
            raise InputError(f"{path} has format {number}, and this portkit reads up to {cls.FORMAT}. Upgrade portkit.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise InputError(f"{path}: " + " ".join(cls._explain(each) for each in error.errors()[:4])) from error

    @classmethod
    def _explain(cls, error: Any) -> str:
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            schema = cls.model_json_schema()
            known = {
                name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())
            }
            similar = difflib.get_close_matches(str(error["loc"][-1]).lower(), known, 1)
            return f"`{key}` is not a known key. " + (f"Did you mean `{similar[0]}`?" if similar else "Remove it.")
        if error["type"] == "missing":
            return f"The key `{key}` is missing."
        if error["type"] == "string_pattern_mismatch":
            digits = error["ctx"]["pattern"][-4:-2]
            return f"`{key}` is {error['input']!r}, but must be all {digits} hex digits, in lower case."
        return f"`{key}`: {error['msg']}."

    def text(self) -> str:
        separators = None if self.INDENT else (",", ":")
        return json.dumps(self.model_dump(mode="json"), indent=self.INDENT, separators=separators) + "\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.text())
