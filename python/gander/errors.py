"""The library's failures. Each is an `Error`, and where one fits, a built-in exception too."""


class Error(Exception):
    """One line: where, what was found, and what to do."""

    __str__ = Exception.__str__  # KeyError would quote it.


class ArgumentError(Error, ValueError):
    """The caller passed something that cannot be right."""


class OutOfMemoryError(Error, MemoryError):
    """The request needs more memory than there is."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class NotFoundError(Error, KeyError):
    """No such file, repository, hook point or tensor."""


class FormatError(Error, ValueError):
    """A file is damaged or inconsistent."""


class UnsupportedError(Error):
    """A file or request is sound, but needs something that gander lacks."""


class NetworkError(Error, ConnectionError):
    """The hub is out of reach, or refuses."""


class DeviceError(Error):
    """A device failed, or was lost."""


class NotFiniteError(Error, ValueError):
    """The model has computed a NaN or an infinity, or a state holds one."""


class ContextError(Error, ValueError):
    """The tokens do not fit the context."""


class StateError(Error):
    """The state is invalid, in use, or cannot be rewound so far."""
