"""The rules that decide whether a policy can lose messages, without a broker."""

import pytest

from proxy.broker.policies import EffectiveQueue, Policy, predict_effective_queue
from proxy.broker.policy_hazards import QueueRole, find_hazards
from proxy.broker.topology_spec import AT_LEAST_ONCE_ARGUMENTS, NO_DELIVERY_LIMIT, Queue

RELEASED = {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}
REFUSING = {**RELEASED, "x-overflow": "reject-publish"}
CLASSIC = {"x-queue-type": "classic", "x-overflow": "reject-publish"}
INBOUND = {**AT_LEAST_ONCE_ARGUMENTS, "x-dead-letter-exchange": "dlx"}
DELAY = {**INBOUND, "x-message-ttl": 2000}
PLAIN = {"x-queue-type": "quorum"}
DROP_HEAD = {"max-length": 10, "overflow": "drop-head"}


@pytest.mark.parametrize(
    ("role", "arguments", "definition", "expected_keys"),
    [
        ("DEAD_LETTER", RELEASED, {"max-length": 10}, {"max-length"}),
        ("DEAD_LETTER", RELEASED, {"max-length-bytes": 10}, {"max-length-bytes"}),
        ("DEAD_LETTER", REFUSING, {"max-length": 10}, set()),
        ("DEAD_LETTER", REFUSING, DROP_HEAD, {"max-length", "overflow"}),
        ("DEAD_LETTER", REFUSING, {"overflow": "drop-head"}, set()),
        ("DEAD_LETTER", CLASSIC, DROP_HEAD, set()),
        ("DEAD_LETTER", REFUSING, {"expires": 1, "message-ttl": 0}, {"expires", "message-ttl"}),
        ("DEAD_LETTER", REFUSING, {"delivery-limit": 0}, {"delivery-limit"}),
        ("DEAD_LETTER", REFUSING, {"delivery-limit": -1}, set()),
        ("DEAD_LETTER", PLAIN, {"delivery-limit": NO_DELIVERY_LIMIT}, set()),
        ("DELAY", DELAY, {"expires": 1}, {"expires"}),
        ("DELAY", DELAY, {"message-ttl": 1, "max-length": 1}, set()),
        ("DELAY", DELAY, {"overflow": "reject-publish-dlx"}, {"overflow"}),
        ("DELAY", DELAY, {"dead-letter-routing-key": "x"}, {"dead-letter-routing-key"}),
        ("CONSUMED", INBOUND, {"message-ttl": 1, "max-length": 1, "delivery-limit": 1}, set()),
        ("CONSUMED", INBOUND, {"overflow": "drop-head"}, {"overflow"}),
        ("CONSUMED", PLAIN, {"message-ttl": 1}, {"message-ttl"}),
        ("CONSUMED", PLAIN, {"delivery-limit": 0}, {"delivery-limit"}),
        ("SERVICE", PLAIN, {"message-ttl": 1, "max-length": 1, "expires": 1}, {"expires"}),
    ],
)
def test_hazard_keys(role, arguments, definition, expected_keys):
    queue = EffectiveQueue("q", arguments["x-queue-type"], arguments, definition)
    assert find_hazards(QueueRole[role], queue).keys() == expected_keys


def test_prediction_merges_highest_priority_policy_with_operator_policy():
    policies = [
        Policy("low", ".*", {"expires": 1}),
        Policy("high", "^q", {"max-length": 5, "message-ttl": 9}, 2),
        Policy("classic", "^q", {"expires": 2}, 3, "classic_queues"),
        Policy("other", "^other", {"expires": 3}, 4),
    ]
    operator_policies = [Policy("operator", "", {"max-length": 7, "message-ttl": 8})]
    queue = predict_effective_queue(Queue("q", PLAIN), policies, operator_policies)
    assert queue.definition == {"max-length": 5, "message-ttl": 8}


@pytest.mark.parametrize("patterns", [("q", ".*"), (r"\p{L}",)])
def test_prediction_is_unverified_for_priority_tie_or_pcre_syntax(patterns):
    policies = [Policy(pattern, pattern, {"expires": 1}) for pattern in patterns]
    assert not predict_effective_queue(Queue("q", PLAIN), policies, []).is_verified
