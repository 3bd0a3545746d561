"""The retry schedule shared by routes and retries."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.config.routes import RetryScheduleSettings
from proxy.relay.retry_schedule import schedule_next_attempt
from proxy.schemas.result import DeadLetterReason


@given(st.lists(st.integers(1, 9), max_size=5), st.integers(1, 40), st.integers(0, 3))
def test_attempts_follow_the_delays_until_exhausted_or_past_the_deadline(
    delays, deadline, processing_time
):
    schedule = RetryScheduleSettings.parse_fields(
        delays=[f"{delay}s" for delay in delays], deadline=f"{deadline}s"
    )
    now, gate_headers, used_delays = 1000.0, {}, []
    while True:
        gate_headers, outcome = schedule_next_attempt(schedule, gate_headers, now)
        if isinstance(outcome, DeadLetterReason):
            break
        used_delays.append(outcome)
        assert now + outcome <= 1000 + deadline
        now += outcome + processing_time
    assert used_delays == delays[: len(used_delays)] and gate_headers["attempt"] == str(
        len(used_delays) + 1
    )
    if outcome is DeadLetterReason.DEADLINE_EXCEEDED:
        assert now + delays[len(used_delays)] > 1000 + deadline
    else:
        assert (outcome, used_delays) == (DeadLetterReason.RETRIES_EXHAUSTED, delays)
