"""A Celery application whose task is retried first by the gate and then by Celery."""

import os
from pathlib import Path

from celery import Celery
from celery.exceptions import Reject
from kombu import Exchange, Queue


def make_app(url):
    app = Celery("labels", broker=url, set_as_current=False)
    app.conf.update(
        task_queues=[Queue("labels.work", Exchange("labels"), "label", no_declare=True)],
        task_default_queue="labels.work",
        task_acks_late=True,
        worker_enable_remote_control=False,
    )

    @app.task(name="labels.print", bind=True, shared=False)
    def print_label(self):
        if self.request.retries:
            Path("exchange.txt").write_text(self.request.delivery_info["exchange"])
            return
        if self.request.delivery_info["exchange"].startswith("amqp-gate."):
            raise self.retry(countdown=0)
        raise Reject(requeue=False)

    return app


if __name__ == "__main__":
    arguments = "worker --pool solo --without-mingle --without-gossip --without-heartbeat"
    make_app(os.environ["LABELS_BROKER"]).worker_main(arguments.split())
