"""Runs the commands in the manual as they are written there, and checks its links."""

import contextlib
import doctest
import os
import re
import shlex
import signal
import subprocess

from testkit.gate_process import COMMAND
from testkit.ports import find_free_port
from testkit.tool_installer import ROOT
from tests.environment import get_order_ids, make_invalid_order, make_order, make_route

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
CODE_BLOCK = re.compile(r"```\w*\n(.*?)```", re.S)


def read_code_blocks(page, prefix):
    blocks = CODE_BLOCK.findall((ROOT / "docs" / page).read_text("utf-8"))
    return [block for block in blocks if block.startswith(prefix)]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def read_links(page):
    """Returns the (file, anchor) of each relative link."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def read_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings():
    broken_links = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in read_links(page)
        if not target.exists() or (anchor and anchor not in read_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_files = {target for target, _ in read_links(ROOT / "README.md")}
    assert set(PAGES) - linked_files == {ROOT / "README.md"}


def test_page_paths_in_source_files_exist():
    patterns = ("proxy/**/*.py", "config/*.yaml", "helm/**/*.yaml", "tests/**/*.py")
    missing_pages = [
        (file.name, path)
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))
        if not (ROOT / path).exists()
    ]
    assert missing_pages == []


def test_tutorial_commands_print_documented_output(environment, tmp_path):
    """Skips the installation step, and replaces only the broker's and the gate's addresses."""
    lines = "".join(read_code_blocks("tutorial.md", "$ ")).splitlines()
    http_address = f"127.0.0.1:{find_free_port()}"
    # `echo` terminates output that has no trailing newline.
    script = "".join(f"{line[2:]}\necho\n" for line in lines if line.startswith("$ "))
    variables = {
        "PATH": f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}",
        "AMQP_URL": environment.url,
        "AMQP_MANAGEMENT_URL": environment.management_url,
        "LOGIN": "guest:guest",
        "VHOST": environment.vhost,
        "AMQP_GATE_HTTP_LISTEN": http_address,
    }
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script.replace("127.0.0.1:9673", http_address)],
        cwd=tmp_path,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    assert shell.returncode == 0, output
    expected = "\n".join(line for line in lines if not line.startswith("$ "))
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, output, flags), output
    assert environment.get_queue_depth("orders.dead") == 0


def test_documented_permissions_are_sufficient(environment, cli):
    environment.bind_queue(key="order.*")
    blocks = read_code_blocks("how-to/grant-permissions.md", "rabbitmqctl set_permissions")
    for block, declare in zip(blocks, (True, False), strict=True):
        patterns = shlex.split(block.replace("\\\n", ""))[-3:]
        url = environment.create_user(
            "gate", **dict(zip(("configure", "write", "read"), patterns, strict=True))
        )
        routes = [make_route(retry={"delays": ["50ms"]})]
        gate = environment.start_gate(broker={"url": url, "declare": declare}, routes=routes)
        assert cli("check", "--broker", "-c", gate.settings_file).returncode == 0
        environment.publish_messages([make_order(1), make_invalid_order(2)])
        environment.publish_message(make_order(3), key="unbound")
        assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
        assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [2, 3]
        assert gate.get_metric("messages_total", outcome="retried") == 1
        assert gate.stop() == 0
        assert not gate.read_logs("route paused")
