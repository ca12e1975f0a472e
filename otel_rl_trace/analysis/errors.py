"""The one error that the reading side raises on purpose."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line that names the cause."""


def is_interrupted_query(error: BaseException) -> bool:
    """DuckDB raises this in place of whatever a signal handler raised during a query, such as Ctrl-C."""
    return isinstance(error, RuntimeError) and str(error) == "Query interrupted"
