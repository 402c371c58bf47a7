"""What is refused, and the error that says why."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""
