"""The names that users type: `name`, `name:3`, `name@alias`, and `a+b` for an ensemble."""

import re
from dataclasses import dataclass
from typing import Self

from cnnreg.errors import UsageError

DEFAULT_ALIAS = "prod"
MAX_NOTE_LENGTH = 1000  # characters; lists and histories carry every note

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
_NAME_RULE = "up to 100 letters (a-z), digits, '.', '_' and '-', starting with a letter or digit"
_REFERENCE = re.compile(rf"({_NAME})(?::([0-9]{{1,9}})|@({_NAME}))?")


@dataclass(frozen=True)
class Reference:
    name: str
    number: int | None = None
    alias: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _REFERENCE.fullmatch(text.strip())
        if match is None:
            raise UsageError(f"{text[:200]!r} does not name one model: write NAME, NAME:NUMBER or NAME@ALIAS")
        name, number, alias = match.groups()
        return cls(name, None if number is None else int(number), alias)

    def __str__(self) -> str:
        if self.number is not None:
            return f"{self.name}:{self.number}"
        return f"{self.name}@{self.alias}" if self.alias else self.name


def members(reference: str) -> list[str]:
    """Split `a+b` into its models, and check each. A plain reference has one."""
    return [str(Reference.parse(member)) for member in reference.split("+")]


def check_name(name: str, of: str = "model") -> None:
    if not re.fullmatch(_NAME, name):
        raise UsageError(f"{name[:200]!r} can't name a {of}: use {_NAME_RULE}")


def checked_note(text: str | None) -> str | None:
    """Check a note and strip the space around it. Returns None if it is blank."""
    note = (text or "").strip()
    if len(note) > MAX_NOTE_LENGTH:
        raise UsageError(f"a note of {len(note):,} characters is too long; the limit is {MAX_NOTE_LENGTH:,}")
    if re.search(r"[\0\ud800-\udfff]", note):  # which no database stores
        raise UsageError("the note holds bytes that are not text in this terminal's encoding")
    return note or None
