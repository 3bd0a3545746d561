"""The invariants of the session and channel state machines, under random event sequences."""

import random

from proxy.edge.protocol.state import (
    ChannelEvent,
    ChannelState,
    ChannelStateMachine,
    SessionEvent,
    SessionState,
    SessionStateMachine,
)

SEQUENCE_COUNT = 2000


def test_session_invariants_hold_for_random_event_sequences():
    rng, client_states, broker_states = random.Random(1), set(), set()
    for _ in range(SEQUENCE_COUNT):
        machine, history = SessionStateMachine(), []
        for event in rng.choices(list(SessionEvent), k=8):
            previous_states = machine.client, machine.broker
            machine.process_event(event)
            history.append(event)
            states = machine.client, machine.broker

            assert machine.is_authenticated == (SessionEvent.OPEN_OK_RECEIVED in history), history
            assert machine.is_authenticated or SessionState.OPEN not in states, history
            assert machine.broker.is_closed == (SessionEvent.CONNECTION_FINISHED in history)
            if machine.broker.is_closed or SessionEvent.CLIENT_FINISHED in history:
                assert machine.client.is_closed, history
            if SessionEvent.CLOSE_RECEIVED_FROM_BROKER in history:
                assert machine.broker in (SessionState.CLOSE_RECEIVED, SessionState.CLOSED), history
            if SessionEvent.CLOSE_SENT_TO_BROKER in history:
                assert machine.broker.is_closing, history
            if previous_states[0] is SessionState.CLOSE_SENT:
                assert machine.is_close_forced, history
            for previous_state, state in zip(previous_states, states, strict=True):
                assert state is previous_state or not previous_state.is_closed, history
                assert state.is_closing or not previous_state.is_closing, history
            client_states.add(machine.client)
            broker_states.add(machine.broker)
    assert client_states == set(SessionState) - {SessionState.CLOSE_RECEIVED}
    assert broker_states == set(SessionState) - {SessionState.FORCE_CLOSED}


def test_channel_number_is_freed_only_when_every_close_is_answered():
    replies = {
        ChannelEvent.CLIENT_CLOSE: ChannelEvent.BROKER_CLOSE_OK,
        ChannelEvent.BROKER_CLOSE: ChannelEvent.CLIENT_CLOSE_OK,
    }
    rng, visited_states = random.Random(2), set()
    for _ in range(SEQUENCE_COUNT):
        machine, expected_replies = ChannelStateMachine(), set()
        is_draining = is_closed = is_freed = False
        events = rng.choices(list(ChannelEvent), k=12)
        for event in events:
            machine.process_event(event)
            if event in replies and not is_freed:
                expected_replies.add(replies[event])
            elif event in expected_replies:
                expected_replies.remove(event)
                is_freed = not expected_replies
            elif event in (ChannelEvent.DRAIN_STARTED, ChannelEvent.RECOVER_COMPLETED):
                is_draining = event is ChannelEvent.DRAIN_STARTED
            is_closed |= event in replies or event is ChannelEvent.ABORTED

            state = machine.state
            assert (state is ChannelState.CLOSED) == is_freed, events
            assert (state.is_closed, state.is_draining) == (is_closed, is_closed or is_draining)
            assert state.awaits_broker_close_ok == (
                ChannelEvent.BROKER_CLOSE_OK in expected_replies
            ), events
            visited_states.add(state)
    assert visited_states == set(ChannelState)
