"""Builds the image with buildah, and verifies that it relays messages as a non-root user.

It needs root and buildah, and no container engine. Unless `--base` names an image to pull, the
base is Debian from debootstrap plus the running Python, so no image registry is needed either.
"""

import argparse
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pika
import psutil

from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.rabbitmq_node import RabbitMqNode
from testkit.tool_installer import ROOT, TOOLS_DIRECTORY

IMAGE, LOCAL_BASE = "localhost/amqp-gate:latest", "localhost/amqp-gate-base:python3.15"
ARCHIVE = ROOT / "dist" / "amqp-gate.tar"
VALID_COUNT, INVALID_COUNT = 1000, 100
_STORAGE = TOOLS_DIRECTORY / "images"
BUILDAH = ["buildah", "--storage-driver=vfs", f"--root={_STORAGE}", f"--runroot={_STORAGE}.run"]


def run_buildah(*arguments: object) -> str:
    command = [*BUILDAH, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_base_image() -> str:
    if LOCAL_BASE in run_buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        return LOCAL_BASE
    print("Building a base image with debootstrap")
    container = run_buildah("from", "scratch")
    try:
        root = Path(run_buildah("mount", container))
        packages = "--include=ca-certificates,libbz2-1.0,libexpat1,libffi8,libsqlite3-0,libssl3"
        command = ["debootstrap", "--variant=minbase", packages, "bookworm", root]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(root / "var/cache/apt/archives")
        ignore = shutil.ignore_patterns("site-packages", "test", "*.a")
        shutil.copytree(
            sys.base_prefix, root / "usr/local", symlinks=True, ignore=ignore, dirs_exist_ok=True
        )
        run_buildah("run", container, "/sbin/ldconfig")
        # pip in the build then trusts the same package index as this machine does.
        bundle = "/etc/ssl/certs/ca-certificates.crt"
        shutil.copy(ssl.get_default_verify_paths().cafile or bundle, f"{root}{bundle}")
        path = "PATH=/usr/local/bin:/usr/bin:/bin"
        run_buildah("config", "--env", f"PIP_CERT={bundle}", "--env", path, container)
        run_buildah("commit", "--quiet", container, LOCAL_BASE)
    finally:
        run_buildah("rm", container)
    return LOCAL_BASE


def assert_claim(condition: object, claim: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def get_modification_times(root: Path) -> dict[str, int]:
    paths = (
        os.path.join(directory, name) for directory, _, names in os.walk(root) for name in names
    )
    return {path: os.lstat(path).st_mtime_ns for path in paths}


def relay_messages(rabbitmq: RabbitMqNode) -> tuple[list[bytes], list[bytes]]:
    """Publish to the route that `init` writes. Return the valid and the received bodies."""
    valid = [
        json.dumps({"order_id": str(number), "amount": 1}).encode() for number in range(VALID_COUNT)
    ]
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("billing", durable=True)
        channel.queue_bind("billing", "orders", "#")
        for body in [b"{}"] * INVALID_COUNT + valid:
            channel.basic_publish(
                "orders.front", "order", body, pika.BasicProperties(type="order.created")
            )

        def get_queue_depth(queue: str) -> int:
            return channel.queue_declare(queue, passive=True).method.message_count

        wait_until(
            lambda: (
                (get_queue_depth("billing"), get_queue_depth("orders.dead"))
                == (VALID_COUNT, INVALID_COUNT)
            ),
            "the messages",
        )
        return valid, [channel.basic_get("billing", auto_ack=True)[2] for _ in valid]


def verify_image(container: str, rabbitmq: RabbitMqNode, directory: Path) -> None:
    root = Path(run_buildah("mount", container))
    config = json.loads(run_buildah("inspect", container))["OCIv1"]["config"]
    compilers = [
        path for name in ("cc", "gcc*", "clang*") for path in root.glob(f"usr/**/bin/{name}")
    ]
    assert_claim(not compilers, "the image contains no compiler")

    subprocess.run([COMMAND, "init", directory], check=True, stdout=subprocess.DEVNULL)
    directory.chmod(0o755)
    run = [
        *BUILDAH,
        "run",
        f"--volume={directory}:{directory}:ro",
        f"--env=AMQP_URL={rabbitmq.url}",
    ]
    gate = GateProcess(directory / "gate.yaml", command=run)
    # The container shares this machine's network, so it must not listen on all addresses.
    run += [f"--env=AMQP_GATE_HTTP_LISTEN=127.0.0.1:{gate.port}", container, "--"]
    subprocess.run([*run, *config["Entrypoint"], "check", "-c", gate.settings_file], check=True)
    run += config["Entrypoint"]
    before = get_modification_times(root)

    with gate:
        gate.wait_for_endpoint()
        process = psutil.Process(gate.process.pid).children(recursive=True)[-1]
        try:
            user = process.uids().effective
            is_gate = any(argument.endswith("/amqp-gate") for argument in process.cmdline())
            assert_claim(
                is_gate and user and config["User"].startswith(f"{user}:"), f"it runs as {user}"
            )
            sent, received = relay_messages(rabbitmq)
            assert_claim(
                sent == received,
                f"{VALID_COUNT} messages are relayed and {INVALID_COUNT} dead-lettered",
            )
        finally:
            process.terminate()
        assert_claim(
            gate.process.wait(30) == 0 and gate.read_logs("stopped"), "SIGTERM stops it cleanly"
        )
    assert_claim(
        get_modification_times(root) == before, "it wrote no file, so the root can be read-only"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="make image ARGS=", description=__doc__)
    parser.add_argument("--base", help="an image with Python, such as python:3.15-slim")
    base = parser.parse_args().base
    required_programs = ["buildah"] if base else ["buildah", "debootstrap"]
    if os.geteuid() or not all(map(shutil.which, required_programs)):
        sys.exit(
            f"This needs root, and these programs: apt-get install {' '.join(required_programs)}"
        )
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    warnings.filterwarnings("ignore", ".*Connection is deprecated")

    argument = f"BASE_IMAGE={base or build_base_image()}"
    print(f"Building {IMAGE}")
    run_buildah("build", "--quiet", "--build-arg", argument, "--tag", IMAGE, ROOT)
    container = run_buildah("from", "--pull-never", IMAGE)
    try:
        with RabbitMqNode(plugins=()) as rabbitmq, tempfile.TemporaryDirectory() as directory:
            verify_image(container, rabbitmq, Path(directory))
    finally:
        run_buildah("rm", container)
        run_buildah("rmi", "--prune")
    ARCHIVE.parent.mkdir(exist_ok=True)
    ARCHIVE.unlink(missing_ok=True)
    run_buildah("push", "--quiet", IMAGE, f"docker-archive:{ARCHIVE}:{IMAGE}")
    print(f"Wrote {ARCHIVE.relative_to(ROOT)}, {ARCHIVE.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
