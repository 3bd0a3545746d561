"""The state machines of a proxied connection and of its channels. No I/O.

Session invariants:
- `is_authenticated` becomes true when the broker sends connection.open-ok, and stays true.
  No peer is OPEN before that.
- The broker side is CLOSED only if the client side is closed too. The client side can close
  first, because frames that the client has already sent must still reach the broker.
- CLOSED and FORCE_CLOSED are final.

Channel invariants:
- A closed channel is also draining, and never reopens. A reused number gets a new channel.
- A channel reaches CLOSED, which frees its number, only when every channel.close has been
  answered. If both peers send channel.close at the same time, that takes two close-ok frames.

An event that has no entry for the current state leaves the state unchanged. The broker, not the
proxy, reports a client's protocol violations.
"""

from enum import Enum, auto
from functools import cached_property


class SessionState(Enum):
    """The state of the proxy's connection with one peer: the client or the broker."""

    HANDSHAKE = auto()
    OPEN = auto()
    CLOSE_SENT = auto()
    """To the broker: any connection.close. To the client: the gate's own, at shutdown."""
    CLOSE_RECEIVED = auto()
    """Broker only: it has sent connection.close and expects close-ok."""
    CLOSED = auto()
    """Nothing more is read from the peer. Output that is already buffered is still written."""
    FORCE_CLOSED = auto()
    """Client only: closed after CLOSE_SENT, so a queued close-ok is not for the broker."""

    # Cached, so that the data path reads an attribute and makes no call.
    @cached_property
    def is_closed(self) -> bool:
        """Whether the state is final."""
        return self in (SessionState.CLOSED, SessionState.FORCE_CLOSED)

    @cached_property
    def is_closing(self) -> bool:
        """Whether the close handshake has started or the connection is closed."""
        return self not in (SessionState.HANDSHAKE, SessionState.OPEN)


class SessionEvent(Enum):
    """An event that can change the state of either peer."""

    OPEN_OK_RECEIVED = auto()
    CLOSE_SENT_TO_CLIENT = auto()
    CLOSE_SENT_TO_BROKER = auto()
    CLOSE_RECEIVED_FROM_BROKER = auto()
    CLIENT_FINISHED = auto()
    """The client disconnected, answered the gate's connection.close, or timed out."""
    CONNECTION_FINISHED = auto()
    """The close handshake with the broker is complete, or the broker disconnected."""


class ChannelState(Enum):
    """The state of a proxied channel."""

    OPEN = auto()
    DRAINING = auto()
    """The broker is about to requeue unacknowledged deliveries, so none is dead-lettered."""
    CLOSING = auto()
    """The connection is closing, or the gate has triggered a channel.close from the broker."""
    AWAITING_CLIENT_CLOSE_OK = auto()
    AWAITING_BROKER_CLOSE_OK = auto()
    AWAITING_BOTH_CLOSE_OKS = auto()
    CLOSED = auto()

    @cached_property
    def is_draining(self) -> bool:
        """Whether the broker will requeue the channel's unacknowledged deliveries."""
        return self is not ChannelState.OPEN

    @cached_property
    def is_closed(self) -> bool:
        """Whether the broker accepts only close and close-ok on the channel."""
        return self not in (ChannelState.OPEN, ChannelState.DRAINING)

    @cached_property
    def awaits_broker_close_ok(self) -> bool:
        """Whether the broker has yet to answer the client's channel.close."""
        return self in (ChannelState.AWAITING_BROKER_CLOSE_OK, ChannelState.AWAITING_BOTH_CLOSE_OKS)


class ChannelEvent(Enum):
    """An event that can change the state of a channel."""

    DRAIN_STARTED = auto()
    RECOVER_COMPLETED = auto()
    ABORTED = auto()
    CLIENT_CLOSE = auto()
    BROKER_CLOSE = auto()
    CLIENT_CLOSE_OK = auto()
    BROKER_CLOSE_OK = auto()


type TransitionTable[Event, State] = frozendict[Event, frozendict[State, State]]


def _build_table[Event, State](
    transitions: dict[Event, dict[State, State]],
) -> TransitionTable[Event, State]:
    return frozendict({event: frozendict(states) for event, states in transitions.items()})


_CLIENT_CLOSE_TRANSITIONS = {
    SessionState.HANDSHAKE: SessionState.CLOSED,
    SessionState.OPEN: SessionState.CLOSED,
    SessionState.CLOSE_SENT: SessionState.FORCE_CLOSED,
}

CLIENT_TRANSITIONS = _build_table(
    {
        SessionEvent.OPEN_OK_RECEIVED: {SessionState.HANDSHAKE: SessionState.OPEN},
        SessionEvent.CLOSE_SENT_TO_CLIENT: {SessionState.OPEN: SessionState.CLOSE_SENT},
        SessionEvent.CLOSE_SENT_TO_BROKER: {},
        SessionEvent.CLOSE_RECEIVED_FROM_BROKER: {
            SessionState.CLOSE_SENT: SessionState.FORCE_CLOSED
        },
        SessionEvent.CLIENT_FINISHED: _CLIENT_CLOSE_TRANSITIONS,
        SessionEvent.CONNECTION_FINISHED: _CLIENT_CLOSE_TRANSITIONS,
    }
)

BROKER_TRANSITIONS = _build_table(
    {
        SessionEvent.OPEN_OK_RECEIVED: {SessionState.HANDSHAKE: SessionState.OPEN},
        SessionEvent.CLOSE_SENT_TO_CLIENT: {},
        SessionEvent.CLOSE_SENT_TO_BROKER: {
            SessionState.HANDSHAKE: SessionState.CLOSE_SENT,
            SessionState.OPEN: SessionState.CLOSE_SENT,
        },
        SessionEvent.CLOSE_RECEIVED_FROM_BROKER: {
            SessionState.HANDSHAKE: SessionState.CLOSE_RECEIVED,
            SessionState.OPEN: SessionState.CLOSE_RECEIVED,
            SessionState.CLOSE_SENT: SessionState.CLOSE_RECEIVED,
        },
        SessionEvent.CLIENT_FINISHED: {},
        SessionEvent.CONNECTION_FINISHED: {
            SessionState.HANDSHAKE: SessionState.CLOSED,
            SessionState.OPEN: SessionState.CLOSED,
            SessionState.CLOSE_SENT: SessionState.CLOSED,
            SessionState.CLOSE_RECEIVED: SessionState.CLOSED,
        },
    }
)

CHANNEL_TRANSITIONS = _build_table(
    {
        ChannelEvent.DRAIN_STARTED: {ChannelState.OPEN: ChannelState.DRAINING},
        ChannelEvent.RECOVER_COMPLETED: {ChannelState.DRAINING: ChannelState.OPEN},
        ChannelEvent.ABORTED: {
            ChannelState.OPEN: ChannelState.CLOSING,
            ChannelState.DRAINING: ChannelState.CLOSING,
        },
        ChannelEvent.CLIENT_CLOSE: {
            ChannelState.OPEN: ChannelState.AWAITING_BROKER_CLOSE_OK,
            ChannelState.DRAINING: ChannelState.AWAITING_BROKER_CLOSE_OK,
            ChannelState.CLOSING: ChannelState.AWAITING_BROKER_CLOSE_OK,
            ChannelState.AWAITING_CLIENT_CLOSE_OK: ChannelState.AWAITING_BOTH_CLOSE_OKS,
        },
        ChannelEvent.BROKER_CLOSE: {
            ChannelState.OPEN: ChannelState.AWAITING_CLIENT_CLOSE_OK,
            ChannelState.DRAINING: ChannelState.AWAITING_CLIENT_CLOSE_OK,
            ChannelState.CLOSING: ChannelState.AWAITING_CLIENT_CLOSE_OK,
            ChannelState.AWAITING_BROKER_CLOSE_OK: ChannelState.AWAITING_BOTH_CLOSE_OKS,
        },
        ChannelEvent.CLIENT_CLOSE_OK: {
            ChannelState.AWAITING_CLIENT_CLOSE_OK: ChannelState.CLOSED,
            ChannelState.AWAITING_BOTH_CLOSE_OKS: ChannelState.AWAITING_BROKER_CLOSE_OK,
        },
        ChannelEvent.BROKER_CLOSE_OK: {
            ChannelState.AWAITING_BROKER_CLOSE_OK: ChannelState.CLOSED,
            ChannelState.AWAITING_BOTH_CLOSE_OKS: ChannelState.AWAITING_CLIENT_CLOSE_OK,
        },
    }
)


class SessionStateMachine:
    """The state of both peers of a session. Only `process_event` changes it."""

    def __init__(self) -> None:
        self.client = self.broker = SessionState.HANDSHAKE
        self.is_authenticated = False

    @property
    def is_close_forced(self) -> bool:
        """Whether the gate has sent its own connection.close to the client at shutdown."""
        return self.client in (SessionState.CLOSE_SENT, SessionState.FORCE_CLOSED)

    def process_event(self, event: SessionEvent) -> None:
        """Apply `event` to the state of both peers."""
        self.client = CLIENT_TRANSITIONS[event].get(self.client, self.client)
        self.broker = BROKER_TRANSITIONS[event].get(self.broker, self.broker)
        self.is_authenticated |= event is SessionEvent.OPEN_OK_RECEIVED


class ChannelStateMachine:
    """The state of one channel. Only `process_event` changes it."""

    def __init__(self) -> None:
        self.state = ChannelState.OPEN

    def process_event(self, event: ChannelEvent) -> None:
        """Apply `event` to the channel's state."""
        self.state = CHANNEL_TRANSITIONS[event].get(self.state, self.state)
