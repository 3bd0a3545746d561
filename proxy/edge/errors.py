"""Errors that the edge reports to the `run` command."""


class MessageLossError(Exception):
    """The shutdown lost publishes without confirms. The edge has logged their number."""
