class PassthroughError(RuntimeError):
    """A failure whose message names the cause and the way out."""
