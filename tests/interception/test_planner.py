"""Checks plans against a model of RabbitMQ's routing, in every state that a failure can leave."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.broker.management import BindingInfo
from proxy.broker.routing_graph import ExchangeInfo, RoutingGraph
from proxy.config.routes import RouteSettings
from proxy.interception.planner import Planner
from proxy.interception.steps import Bind, DeclareExchange, DeleteExchange, Unbind
from tests.interception.helpers import SWITCH, make_intercepting_route

KEYS = ["a", "b", "c"]


class BrokerModel:
    def __init__(self, exchange_type, bindings):
        alternate = {"alternate-exchange": "unmatched"}
        self.route = RouteSettings.parse_fields(
            **make_intercepting_route(exchange_type=exchange_type)
        )
        self.exchanges = {
            name: ExchangeInfo(name, exchange_type, arguments=alternate)
            for name in ("orders", "orders.checked")
        } | {name: ExchangeInfo(name, "topic") for name in ("unmatched", "other")}
        self.bindings = [BindingInfo("unmatched", "leftovers", "queue", "#"), *bindings]

    def create_planner(self):
        return Planner(self.route, RoutingGraph(self.exchanges.values(), [], self.bindings))

    def apply_step(self, step):
        match step:
            case Bind(binding):
                self.bindings.append(binding)
            case Unbind(binding):
                self.bindings.remove(binding)
            case DeclareExchange(entity):
                info = ExchangeInfo(entity.name, "fanout", arguments=dict(entity.arguments))
                self.exchanges[entity.name] = info
            case DeleteExchange(name):
                del self.exchanges[name]
                self.bindings = [
                    item for item in self.bindings if name not in (item.source, item.destination)
                ]

    def count_deliveries(self, exchange, key):
        pending, queues = [exchange], set()
        for name in pending:
            if not (info := self.exchanges.get(name)):
                continue
            matches = [
                (binding.destination_type, binding.destination)
                for binding in self.bindings
                if binding.source == name
                and (info.type == "fanout" or binding.routing_key in (key, "#"))
            ] or [("exchange", info.arguments.get("alternate-exchange"))]
            queues |= {target for kind, target in matches if kind == "queue"}
            pending += {target for kind, target in matches if kind == "exchange"} - set(pending)
        deliveries = Counter(queues - {"orders.inbound"})
        if "orders.inbound" in queues:
            deliveries += self.count_deliveries("orders.checked", key)
        return deliveries


@given(
    st.sampled_from(["topic", "direct", "fanout"]),
    st.sets(st.tuples(st.sampled_from(["q1", "q2", "q3"]), st.sampled_from(KEYS[:2]))),
    st.lists(st.tuples(st.booleans(), st.integers(1, 20)), min_size=1, max_size=6),
)
def test_any_sequence_of_interrupted_commands_keeps_routing(exchange_type, pairs, commands):
    bindings = [BindingInfo("orders", queue, "queue", key) for queue, key in sorted(pairs)]
    model = BrokerModel(exchange_type, bindings)
    expected = [model.count_deliveries("orders", key) for key in KEYS]
    for is_attach, step_count in [*commands, (True, 50), (False, 50)]:
        for _ in range(step_count):
            planner = model.create_planner()
            plan = (
                planner.plan_attach(skip_exclusive=False)
                if is_attach
                else planner.plan_detach(remove=False, needs_drain=False)
            )
            assert not plan.blockers
            if not plan.phases:
                assert planner.is_attached == is_attach
                break
            model.apply_step(plan.phases[0][-1])
            assert [model.count_deliveries("orders", key) for key in KEYS] == expected
    assert {repr(item) for item in model.bindings if item.source == "orders"} == set(
        map(repr, bindings)
    )
    assert [model.count_deliveries("orders.checked", key) for key in KEYS] == expected


@pytest.mark.parametrize(
    ("bindings", "expected_text"),
    [
        ([("orders", "other", "exchange", "#"), ("other", "orders", "exchange", "#")], "loop"),
        ([("orders", "orders.inbound", "queue", "#")], "loop"),
        ([("orders", SWITCH.replace("orders", "x"), "exchange", "#")], "another route"),
        ([("orders", "..", "queue", "#")], "cannot address"),
        ([("other", "orders", "exchange", "a.*"), ("other", "q1", "queue", "*.b")], "duplicates"),
        ([("other", "orders", "exchange", "a.*"), ("other", "q1", "queue", "b.*")], None),
    ],
)
def test_attach_refuses_loops_and_parallel_paths(bindings, expected_text):
    bindings = [BindingInfo(*fields) for fields in [*bindings, ("orders", "q1", "queue", "#")]]
    plan = BrokerModel("topic", bindings).create_planner().plan_attach(skip_exclusive=False)
    assert bool(plan.phases) == (expected_text is None)
    assert [expected_text in blocker for blocker in plan.blockers] == [True] * bool(expected_text)


def test_remove_refuses_to_delete_bindings_that_it_does_not_restore():
    bindings = [
        BindingInfo("orders.checked", "q1", "queue", "#"),
        BindingInfo("other", "orders.checked", "exchange", "#"),
    ]
    plan = (
        BrokerModel("topic", bindings).create_planner().plan_detach(remove=True, needs_drain=False)
    )
    assert (len(plan.blockers), plan.phases) == (2, [])
