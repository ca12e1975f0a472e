"""The one error that the reading side raises on purpose."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line that names the cause."""
