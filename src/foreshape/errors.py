"""Every error that foreshape raises on purpose, grouped by who is at fault."""


class ForeshapeError(Exception):
    """The base of them all. Its message is whole: it needs no traceback to be understood."""


class UsageError(ForeshapeError, ValueError):
    """The call or the file is at fault. Commands exit with status 2."""


class ModelError(ForeshapeError):
    """The model or its sizes are at fault. Commands exit with status 1."""


class ShapeError(ModelError):
    """An operator refuses its inputs. `sizes` are those that clash, so that their sources can be named."""

    def __init__(self, reason: str, *sizes: object) -> None:
        super().__init__(f"{reason}, {' vs '.join(map(str, sizes))}" if sizes else reason)
        self.reason = reason
        self.sizes = sizes


class Undecided(ForeshapeError):
    """A question has no answer yet. A rule that lets this escape gets outputs of unknown shape."""

    def __init__(self, message: str, condition: object = None) -> None:
        super().__init__(message)
        self.condition = condition  # the question, where it is one about sizes
