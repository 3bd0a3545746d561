"""A result of `check --broker`."""

from dataclasses import dataclass
from typing import Literal

POLICY_WARNING = "Only one policy applies to a queue, so this may displace yours: merge the two."


@dataclass(frozen=True)
class AuditFinding:
    """A difference between the broker and the settings, or a fact that cannot be verified."""

    level: Literal["missing", "unsafe", "unverified", "note"]
    route: str
    """The name of the route, retry or guard. Empty if the finding applies to all of them."""
    text: str
    remediation: str = ""
    warning: str = ""
    """A side effect of the remediation."""

    @property
    def is_serious(self) -> bool:
        """Whether the gate cannot run, or can lose messages, until this is fixed."""
        return self.level in ("missing", "unsafe")
