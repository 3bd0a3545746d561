"""The exception that schema sources raise."""


class RegistryError(Exception):
    """Schemas could not be loaded.

    `unreachable` is true if the registry did not respond usefully, and false if the schemas or the
    settings are invalid.
    """

    def __init__(self, *problems: str, unreachable: bool = False) -> None:
        self.problems = list(dict.fromkeys(problems))
        """One message for each error, with its file or URL, its line if known, and the cause."""
        self.unreachable = unreachable
        super().__init__("\n".join(self.problems))
