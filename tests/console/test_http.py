"""The JSON API, and the checks that every request passes."""

import ssl
import time
import urllib.request

import pytest
import trustme

from testkit.console_process import ConsoleProcess
from testkit.polling import wait_until
from tests.console.helpers import make_body
from tests.environment import get_order_ids

GROUPS = "/api/v1/groups"


def test_api_previews_replays_and_discards_the_groups_that_dlq_lists(site, cli):
    site.add_dead_letters([make_body(1), make_body(2)])
    site.add_dead_letters([make_body(3, amount="1")], reason="rejected")
    valid, invalid = site.scan_groups()
    expected = {"route": "orders", "type": "order.created", "pointer": "/amount", "count": 1}
    assert expected.items() <= invalid.items()
    assert invalid["group"] in cli("dlq", "list", "-c", site.settings_file).stdout
    assert site.post_action("replay", valid, site.operator, True).parse_json()["count"] == 2
    assert site.environment.get_queue_depth("billing") == 0
    assert site.post_action("replay", valid, site.operator).parse_json()["ok"]
    assert get_order_ids(site.environment.consume_messages("billing", 2)) == [1, 2]
    result = site.post_action("replay", invalid, site.operator).parse_json()
    assert not result["ok"] and result["remaining"][0]["why"].startswith("still invalid")
    assert site.post_action("discard", invalid, site.operator).parse_json()["count"] == 1
    assert site.console.send_request(GROUPS, login=site.operator).parse_json() == []
    assert site.environment.get_queue_depth("orders.dead") == 0


def test_preview_reads_the_queue_only_after_its_depth_changes(site):
    site.add_dead_letters([make_body(1), make_body(2), make_body(3)])
    [group] = site.scan_groups()
    channel = site.environment.channel

    def get_scan_id():
        method, properties, _ = channel.basic_get("orders.dead")
        channel.basic_reject(method.delivery_tag)
        site.environment.wait_for_depth("orders.dead", 3)
        return properties.headers["x-gate-scan"]

    scan_id = get_scan_id()
    for action in ("replay", "discard"):
        assert site.post_action(action, group, site.operator, True).parse_json()["count"] == 3
    assert get_scan_id() == scan_id
    channel.basic_get("orders.dead", auto_ack=True)
    site.environment.wait_for_depth("orders.dead", 2)
    result = site.post_action("replay", group, site.operator, True).parse_json()
    assert (result["selected"], result["count"]) == (3, 2)


def test_action_reports_a_previewed_message_that_another_has_replaced(site):
    site.add_dead_letters([make_body(1)])
    [group] = site.scan_groups()
    site.purge_queues()
    site.add_dead_letters([make_body(2)])
    result = site.post_action("discard", group, site.operator).parse_json()
    assert (result["ok"], result["count"], result["remaining"][0]["count"]) == (False, 0, 1)
    assert get_order_ids(site.environment.consume_messages("orders.dead", 1)) == [2]


def test_api_requires_read_and_target_permissions(site):
    site.add_dead_letters([make_body(1), make_body(2)])
    site.add_dead_letters([make_body(3)], "mail.dead")
    orders, mail = site.scan_groups()
    assert site.console.send_request(GROUPS, login=site.outsider).parse_json() == []
    for group, login in ((orders, site.outsider), (orders, site.viewer), (mail, site.regional)):
        for action in ("replay", "discard"):
            assert site.post_action(action, group, login).status == 403
    assert site.post_action("replay", mail, site.operator).parse_json()["count"] == 1
    assert get_order_ids(site.environment.consume_messages("mail", 1)) == [3]
    assert site.environment.get_queue_depth("orders.dead") == 2


def test_topic_permissions_apply_to_each_routing_key_and_cc_header(site):
    site.add_dead_letters([make_body(1)])
    site.add_dead_letters([make_body(2)], routing_key="order.us")
    site.add_dead_letters([make_body(3)], headers={"CC": ["order.us"]})
    [group] = site.scan_groups()
    result = site.post_action("replay", group, site.regional).parse_json()
    assert result["remaining"] == [{"why": "no write permission on the target", "count": 2}]
    assert get_order_ids(site.environment.consume_messages("billing", 1)) == [1]


def test_permission_checks_deliver_no_message(site):
    site.add_dead_letters([make_body(1)])
    for _ in range(3):
        assert site.console.open_session(*site.viewer)
    [(method, _, _)] = site.environment.consume_messages("orders.dead", 1)
    assert not method.redelivered


def test_new_dead_letters_appear_without_a_manual_rescan(site):
    assert site.scan_groups() == []
    site.add_dead_letters([make_body(1)])
    wait_until(lambda: site.console.send_request(GROUPS, login=site.operator).parse_json(), "", 90)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"json_body": {"group": "missing", "dry_run": True}}, 404),
        ({"json_body": {"group": "a"}}, 400),
        ({"json_body": {"group": "a", "dry_run": "false"}}, 400),
        ({"json_body": {"group": "a", "dry_run": False, "limit": 1}}, 400),
        ({"form": {"group": "a"}}, 415),
        ({"json_body": {}, "headers": {"Origin": "http://other.example"}}, 403),
        ({}, 405),
    ],
)
def test_api_refuses_a_malformed_request(site, options, status):
    response = site.console.send_request("/api/v1/discard", login=site.operator, **options)
    assert (response.status, response.parse_json()["ok"]) == (status, False)


def test_api_refuses_missing_and_empty_logins_and_the_session_cookie(site):
    send_request = site.console.send_request
    assert "Basic" in send_request(GROUPS).headers["WWW-Authenticate"]
    assert send_request(GROUPS, site.console.open_session(*site.operator)).status == 401
    for login in (("", ""), ("", "guest"), ("guest", ""), ("nobody", "guest")):
        assert send_request(GROUPS, login=login).status == 401


def test_guest_is_refused_on_a_forwarded_request(site):
    login = ("guest", "guest")
    assert site.console.send_request(GROUPS, login=login).status == 200
    for headers in ({"X-Forwarded-For": "127.0.0.1"}, {"Forwarded": "for=192.0.2.1"}):
        assert site.console.send_request(GROUPS, headers, login=login).status == 401


def test_forms_need_the_csrf_token_and_the_same_origin(site):
    cookie, send_request = site.console.open_session(*site.operator), site.console.send_request
    form = {"csrf_token": site.get_csrf_token(cookie)}
    for token in ("", "wrong", "é"):
        assert send_request("/logout", cookie, form={"csrf_token": token}).status == 403
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert send_request("/logout", cookie | headers, form=form).status == 403
    assert send_request("/logout", cookie, form=form).status == 303


def test_unknown_host_is_refused_and_responses_have_a_strict_policy(site):
    assert site.console.send_request("/login", {"Host": "other.example"}).status == 400
    for path in ("/login", "/static/console.js", "/", GROUPS):
        policy = site.console.send_request(path).headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


@pytest.mark.parametrize("path", ["//other.example", "/\\other.example", "https://other.example"])
def test_login_redirects_only_within_the_console(site, path):
    form = {"username": site.viewer[0], "password": site.viewer[1], "next": path}
    assert site.console.send_request("/login", form=form).headers["Location"] == "/"


def test_proxy_options_rate_limit_and_session_expiry(site):
    options = "--allow-host=ops.example", "--trusted-proxy=127.0.0.1", "--session-timeout=2s"
    with ConsoleProcess(site.settings_file, *options) as console:

        def get_status(login, address="192.0.2.1"):
            headers = {"Host": "ops.example", "X-Forwarded-For": address}
            return console.send_request(GROUPS, headers, login=login).status

        assert [get_status((site.viewer[0], "wrong")) for _ in range(6)] == [401] * 5 + [429]
        assert get_status(site.viewer) == 429
        assert get_status(site.viewer, "192.0.2.2") == 200
        assert console.send_request(GROUPS, login=("guest", "guest")).status == 401
        cookie = console.open_session(*site.viewer)
        assert console.send_request("/actions", cookie).status == 200
        time.sleep(2.1)  # Polling would keep the session alive.
        assert console.send_request("/actions", cookie).headers["Location"].startswith("/login")
        assert console.stop() == 0


def test_tls_serves_the_login_page(site, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    file = tmp_path / "console.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with (
        ConsoleProcess(site.settings_file, "--tls-cert-file", file) as console,
        opener.open(f"https://127.0.0.1:{console.port}/login") as response,
    ):
        assert b"Log in" in response.read()


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [
        ("--listen=9674", "expected HOST:PORT"),
        ("--allow-host=https://ops.example", "without a scheme"),
        ("--tls-cert-file=missing.pem", "cannot load the certificate"),
        ("--listen=127.0.0.1:{port}", "cannot listen on"),
    ],
)
def test_invalid_option_exits_with_its_cause(site, cli, option, expected_text):
    result = cli("console", "-c", site.settings_file, option.format(port=site.console.port))
    assert result.returncode == 2 and expected_text in result.stderr
