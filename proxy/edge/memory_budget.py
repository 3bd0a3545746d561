"""Limits the bytes that all edge connections buffer in one direction. No I/O.

The gate forwards whole messages, so pausing every connection at the limit would deadlock: each
would hold a part of a message. One connection at a time, the owner, may therefore exceed the limit.

Invariants:
- Above the limit, only the owner and connections within UNRESTRICTED_BYTES are read.
- The owner changes only after it has released memory, so the excess is about one message.
- Paused connections become the owner in the order in which they paused.
"""

from collections.abc import Callable

UNRESTRICTED_BYTES = 256 << 10
"""A connection that buffers at most this much is always read, so small messages keep flowing."""


class MemoryBudget:
    """The state that the accounts of one direction share."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self.owner: MemoryAccount | None = None
        self.paused_accounts: dict[MemoryAccount, None] = {}
        """An ordered set."""


class MemoryAccount:
    """One connection's part of a budget. `on_resume` asks it to call `update_usage` again."""

    def __init__(self, budget: MemoryBudget, on_resume: Callable[[], None]) -> None:
        self.used_bytes = 0
        self._budget, self._on_resume = budget, on_resume

    @property
    def is_paused(self) -> bool:
        """Whether the budget is the only reason not to read from the connection."""
        return self in self._budget.paused_accounts

    @property
    def is_delaying_others(self) -> bool:
        """Whether other connections wait for this one to complete its message."""
        return self._budget.owner is self and bool(self._budget.paused_accounts)

    def update_usage(self, used_bytes: int, *, can_read: bool) -> bool:
        """Record the connection's buffered bytes, and return whether to read from it.

        `can_read` is False if the connection is paused for another reason.
        """
        budget, paused_accounts = self._budget, self._budget.paused_accounts
        budget.used_bytes += used_bytes - self.used_bytes
        is_unrestricted = used_bytes <= UNRESTRICTED_BYTES
        has_released_memory = used_bytes < self.used_bytes - UNRESTRICTED_BYTES
        self.used_bytes = used_bytes
        is_exhausted = budget.used_bytes > budget.max_bytes
        if budget.owner is self and (is_unrestricted or has_released_memory or not is_exhausted):
            budget.owner = None
        if is_exhausted and can_read and not is_unrestricted and budget.owner is not self:
            paused_accounts[self] = None
        else:
            paused_accounts.pop(self, None)
        while paused_accounts and not (is_exhausted and budget.owner):
            account = next(iter(paused_accounts))
            del paused_accounts[account]
            if is_exhausted:
                budget.owner = account
            if account is not self:
                account._on_resume()
        return can_read and self not in paused_accounts
