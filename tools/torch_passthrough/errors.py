"""The one error that the package raises on purpose."""


class PassthroughError(RuntimeError):
    """A failure whose message names the cause and the way out."""
