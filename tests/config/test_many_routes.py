"""The checks that involve several routes."""

from proxy.config import cross_validation
from proxy.config.loader import load_settings
from tests.validation.helpers import write_files


def test_unrelated_routes_are_not_compared(tmp_path, monkeypatch):
    routes = [
        {
            "name": f"route{n}",
            "queue": f"inbound{n}",
            "bind": [{"exchange": f"front{n}", "routing_key": "#"}],
            "exchange": f"valid{n}",
            "dead_letter": {"exchange": "dlx", "queue": "dead"},
        }
        for n in range(50)
    ]
    routes[0]["exchange"] = "front1"
    settings = {"broker": {"url": "amqp://127.0.0.1"}, "registry": {"path": "."}, "routes": routes}
    compared_exchanges = []
    monkeypatch.setattr(
        cross_validation,
        "_binding_matches",
        lambda binding, *_: compared_exchanges.append(binding.exchange),
    )
    load_settings(write_files(tmp_path, {"gate.yaml": settings}) / "gate.yaml")
    assert compared_exchanges == ["front1"]
