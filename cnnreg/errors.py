"""Every failure that users see: one line that names the cause and the way out."""

from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

# In a failed call's trailing metadata: the error's `kind`, since two kinds may share a status.
ERROR_KIND_KEY = "x-cnnreg-error"


class CnnregError(Exception):
    """The root of the tree. `status` names a gRPC status code."""

    status: ClassVar[str] = "INTERNAL"
    exit_code: ClassVar[int] = 1

    @property
    def kind(self) -> str:
        """The name of the class in this module that the error belongs to, which every client knows."""
        return next(parent.__name__ for parent in type(self).__mro__ if parent.__module__ == __name__)


class UsageError(CnnregError):
    """An option, name or request that can never be right."""

    status = "INVALID_ARGUMENT"
    exit_code = 2


class InputError(CnnregError):
    """A file whose content can't be used: an image, weights, a list, a data set."""

    status = "INVALID_ARGUMENT"


class NotFoundError(CnnregError):
    """A model, version, alias or file that doesn't exist."""

    status = "NOT_FOUND"


class ConflictError(CnnregError):
    """A sound request that the present state rules out."""

    status = "FAILED_PRECONDITION"


class IntegrityError(CnnregError):
    """Stored or downloaded bytes that are missing or differ from their hash."""

    status = "DATA_LOSS"


class UnavailableError(CnnregError):
    """A server, database, store or device that can't be reached; a retry may succeed."""

    status = "UNAVAILABLE"


class OverloadedError(CnnregError):
    """More work than there is room for."""

    status = "RESOURCE_EXHAUSTED"


class DeadlineError(CnnregError):
    """A call that ran out of time."""

    status = "DEADLINE_EXCEEDED"


class AccessError(CnnregError):
    """Missing or wrong credentials."""

    status = "UNAUTHENTICATED"


def error_from_status(status: str, message: str, kind: str | None = None) -> CnnregError:
    """Rebuild an error that crossed a process boundary. `kind` chooses among the classes of that status."""
    known: list[type[CnnregError]] = [CnnregError, *CnnregError.__subclasses__()]
    classes = [each for each in known if each.status == status] or known
    return next((each for each in classes if each.__name__ == kind), classes[0])(message)


def first_line(error: Exception) -> str:
    """Of another library's message, which may go on with a stack trace."""
    return str(error).strip().partition("\n")[0]


def listing(names: Iterable[object], most: int = 20) -> str:
    """The names that exist, for an error message: "a, b, c", cut short after `most`."""
    shown = [str(name) for name in islice(names, most + 1)]
    return ", ".join(shown[:most] + ["…"] * (len(shown) > most)) or "none"
