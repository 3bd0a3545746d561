"""Reruns `amqp-gate` until it exits by itself. Each run gets SIGKILL after its first API write."""

import importlib
import os
import signal
import sys

from proxy.broker.management import ManagementClient
from proxy.cli.main import main

send_request = ManagementClient.send_request


async def send_request_and_kill(self, method, *path, **options):
    response = await send_request(self, method, *path, **options)
    if method != "GET":
        os.kill(os.getpid(), signal.SIGKILL)
    return response


if __name__ == "__main__":
    ManagementClient.send_request = send_request_and_kill
    # Importing once and forking saves most of the time of each run.
    for module in ("proxy.cli.attach", "proxy.config.loader", "proxy.interception.service"):
        importlib.import_module(module)
    while child_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
        if exit_code != -signal.SIGKILL:
            sys.exit(exit_code)
        print("killed", flush=True)
    main()
