"""A Celery application for a real worker. Task results are stored as files."""

import os
from pathlib import Path

from celery import Celery
from kombu import Exchange, Queue


def make_app(url, result_directory):
    app = Celery("shop", broker=url, backend=f"file://{result_directory}", set_as_current=False)
    source_exchange = Exchange("orders.front", "topic")
    app.conf.update(
        task_queues=[Queue("tasks", Exchange("orders", "topic"), "#")],
        # Publish to the gate's source exchange instead of the worker's exchange.
        task_routes={
            "*": {"queue": Queue("orders.inbound", source_exchange, "task", no_declare=True)}
        },
        task_default_queue="tasks",
        worker_enable_remote_control=False,
        result_chord_retry_interval=0.1,
    )

    @app.task(name="shop.add", shared=False)
    def add_numbers(x, y):
        return x + y

    @app.task(name="shop.total", shared=False)
    def sum_numbers(numbers):
        return sum(numbers)

    @app.task(name="shop.flaky", bind=True, shared=False)
    def retry_once(self):
        if not self.request.retries:
            raise self.retry(countdown=0)
        return self.request.retries

    return app


if __name__ == "__main__":
    arguments = "worker --pool solo --without-mingle --without-gossip --without-heartbeat"
    make_app(os.environ["SHOP_BROKER"], Path.cwd()).worker_main(arguments.split())
