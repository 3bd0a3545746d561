"""Times the console on a full dead-letter queue: `python -m bench.console`.

Each dead letter has about 1 kB, a sensitive field, and one of 3 types and 5 producers.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import pika

from testkit.console_process import ConsoleProcess
from testkit.polling import wait_until
from testkit.rabbitmq_node import RabbitMqNode

COUNT = 100_000
_REPEAT_COUNT = 9
_LOGIN = ("guest", "guest")
_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "note": {"type": "string"},
        "email": {"x-gdpr-sensitive": True},
    },
}


def _publish_dead_letters(url: str, count: int) -> None:
    with pika.BlockingConnection(pika.URLParameters(f"{url}?heartbeat=0")) as connection:
        channel = connection.channel()
        channel.exchange_declare("orders", "topic", durable=True)
        for queue in ("dead", "billing"):
            channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})
        channel.queue_bind("billing", "orders", "#")
        channel.tx_select()
        for number in range(count):
            headers = {
                "x-gate-reason": "unroutable",
                "x-gate-route": "orders",
                "x-gate-time": str(int(1000 * (time.time() - count + number))),
                "x-gate-exchange": "front",
                "x-gate-routing-key": "order.eu",
            }
            properties = pika.BasicProperties(
                type=f"type{number % 3}",
                app_id=f"app{number % 5}",
                message_id=f"m{number}",
                headers=headers,
            )
            body = {"id": number, "email": f"c{number}@example.com", "note": "lorem ipsum " * 79}
            channel.basic_publish("", "dead", json.dumps(body), properties)
            if number % 1000 == 0:
                channel.tx_commit()
        channel.tx_commit()
        wait_until(lambda: channel.queue_declare("dead", True).method.message_count == count)


def _write_settings(directory: Path, url: str) -> Path:
    (directory / "schemas").mkdir()
    for number in range(3):
        (directory / f"schemas/type{number}.json").write_text(json.dumps(_SCHEMA))
    dead_letter = {"exchange": "dlx", "queue": "dead"}
    route = {"name": "orders", "queue": "inbound", "exchange": "orders", "dead_letter": dead_letter}
    sections = {"broker": {"url": url}, "registry": {"path": "schemas"}, "routes": [route]}
    (file := directory / "gate.yaml").write_text(json.dumps(sections))
    return file


def _time_request(console: ConsoleProcess, path: str, **options: Any) -> tuple[float, str]:
    start_time = time.perf_counter()
    response = console.send_request(path, **options)
    if response.status != 200:
        raise RuntimeError(f"{path} returned {response.status}: {response.text[-1000:]}")
    return time.perf_counter() - start_time, response.text


def measure_console(rabbitmq: RabbitMqNode, count: int = COUNT) -> dict[str, Any]:
    """Return the scan times, the median and maximum latency of each page, and the peak memory."""
    _publish_dead_letters(rabbitmq.url, count)
    with (
        tempfile.TemporaryDirectory() as directory,
        ConsoleProcess(_write_settings(Path(directory), rabbitmq.url)) as console,
    ):
        seconds, text = _time_request(console, "/api/v1/groups", login=_LOGIN)
        groups = json.loads(text)
        if sum(group["count"] for group in groups) != count:
            raise RuntimeError(f"the scan did not find {count} dead letters: {groups}")
        results = {"messages": count, "scan_seconds": round(seconds, 1), "milliseconds": {}}
        cookie = console.open_session(*_LOGIN)
        listing = console.send_request("/messages", cookie).text
        message_path = listing.partition('class="row-link" href="')[2].partition('"')[0]
        for name, (path, expected_text) in {
            "overview": ("/", f"{count:,}"),
            "group": (f"/groups/{groups[0]['group']}", f"{groups[0]['count']:,} dead letters"),
            "last_page": ("/messages?page=999999", ">m0<"),
            "filter": ("/messages?producer=app0&type=type0", "app0"),
            "search_one_match": (f"/messages?contains=m{count - 1}", "1 dead letter"),
            "search_all_match": ("/messages?contains=ipsum", f"{count:,} dead letters"),
            "message": (message_path, "***"),
        }.items():
            samples = [_time_request(console, path, headers=cookie) for _ in range(_REPEAT_COUNT)]
            if expected_text not in samples[0][1]:
                raise RuntimeError(f"{path} lacks {expected_text!r}")
            times = [1000 * seconds for seconds, _ in samples]
            results["milliseconds"][name] = {
                "median": round(statistics.median(times)),
                "max": round(max(times)),
            }
        results["peak_mib_after_browsing"] = round(console.get_peak_rss_mib())
        _time_request(console, "/api/v1/groups?refresh=true", login=_LOGIN)
        results["peak_mib_after_rescan"] = round(console.get_peak_rss_mib())
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=COUNT)
    message_count = parser.parse_args().messages
    with RabbitMqNode() as node:
        print(json.dumps(measure_console(node, message_count), indent=2))
