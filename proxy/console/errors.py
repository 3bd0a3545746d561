"""The error that request handlers raise."""

from http import HTTPStatus


class RequestError(Exception):
    """A request fails with `status`. The text is shown to the user."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        super().__init__(text)
        self.status = status
