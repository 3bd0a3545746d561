"""Routes on a broker with a low `channel_max`."""

import pytest

from tests.environment import make_invalid_order, make_route


@pytest.mark.parametrize("channel_max", [64, 4])
def test_error_replies_stay_within_channel_max(environment, rabbitmq, channel_max):
    environment.channel.queue_declare("replies", durable=True)
    set_limit_expression = "application:set_env(rabbit, channel_max, {})."
    rabbitmq.run_rabbitmqctl("eval", set_limit_expression.format(channel_max))
    try:
        gate = environment.start_gate(routes=[make_route(error_reply=True)])
        environment.publish_messages(map(make_invalid_order, range(1000)), reply_to="replies")
        environment.wait_for_depth("replies", 1000)
        assert gate.stop() == 0
    finally:
        rabbitmq.run_rabbitmqctl("eval", set_limit_expression.format(2047))
    depths = map(environment.get_queue_depth, ("orders.inbound", "orders.dead", "replies"))
    assert list(depths) == [0, 1000, 1000]
    assert not gate.read_logs("route paused")
