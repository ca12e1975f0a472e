class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line that names the cause."""
