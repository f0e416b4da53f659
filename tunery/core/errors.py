"""Errors that are meant for users."""


class TuneryError(Exception):
    """A failure whose message tells the user all there is to know; shown without a traceback."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        # A JSON key may hold half a surrogate pair, which no output could carry.
        field = field and field.encode(errors="backslashreplace").decode()
        super().__init__(cause, field)
        self.cause = cause
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class InvalidError(TuneryError, ValueError):
    """Bad input. A ValueError, so that a pydantic validator can raise it and name a field."""


class NotFoundError(TuneryError):
    """The thing asked for does not exist."""


class ConflictError(TuneryError):
    """The request is well formed, but does not fit the present state."""


class BusyError(TuneryError):
    """The queue is full."""


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def summary_of(error: BaseException | str, limit: int = 500) -> str:
    """One line from an exception, whose text may run to pages of IR when TVM raised it."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
