"""Drives the console with Chromium, against a real broker."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit.chromium import find_chromium
from testkit.console_process import ConsoleProcess
from testkit.polling import wait_until
from tests.console.helpers import EMAIL, click_button, confirm_action, make_body
from tests.environment import get_order_ids

MARKUP = "</textarea></title>\"'><img class=injected src=x><script>document.title=1</script>"


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright's event loop would conflict with asynchronous tests."""
    if not (executable := find_chromium()):
        pytest.skip("chromium is not on PATH, and installing it needs root and apt-get")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        yield page
    assert not problems


def test_login_returns_to_the_requested_page_and_logout_ends_the_session(site, page):
    site.log_in(page, (site.operator[0], "wrong"), "/schemas")
    expect(page.get_by_role("alert")).to_contain_text("user name or password is wrong")
    page.get_by_label("User name").fill(site.operator[0])
    page.get_by_label("Password").fill(site.operator[1])
    click_button(page, "Log in")
    expect(page.get_by_role("heading", name="Schemas")).to_be_visible()
    [cookie] = page.context.cookies()
    assert cookie["httpOnly"]
    click_button(page, "Log out")
    page.context.add_cookies([cookie])
    page.goto(site.console.url)
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()


def test_viewer_sees_only_readable_queues_and_cannot_act_or_reveal(site, page):
    site.add_dead_letters([make_body(1)])
    site.add_dead_letters([make_body(2)], "mail.dead")
    groups = {group["queue"]: group["group"] for group in site.scan_groups()}
    site.log_in(page, site.viewer)
    expect(page.locator(".tiles")).to_contain_text("team-orders")
    assert "mail" not in page.locator("main").inner_text()
    assert page.goto(f"{site.console.url}/groups/{groups['mail.dead']}").status == 404
    page.goto(f"{site.console.url}/messages")
    page.locator(".row-link").click()
    page.wait_for_url(re.compile("/messages/."))
    message_url = page.url
    for name in ("Replay", "Discard", "Export", "Reveal"):
        page.goto(message_url)
        click_button(page, name)
        expect(page.get_by_role("alert")).to_contain_text("lacks write permission on exchange")
        assert EMAIL not in page.content()
    assert site.environment.get_queue_depth("orders.dead") == 1


def test_search_filters_and_paging_use_the_snapshot_and_skip_masked_values(site, page):
    site.add_dead_letters([make_body(n) for n in range(60)], properties={"app_id": "web"})
    site.add_dead_letters([make_body(99, note='Say "Hi"')], properties={"app_id": "ios"})
    site.open_group(page)
    scan_count = len(site.console.read_logs("console scanned"))
    expect(page.locator(".row-link")).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".row-link")).to_have_count(11)
    page.get_by_label("Producer").select_option("ios")
    click_button(page, "Filter")
    expect(page.locator(".row-link")).to_have_count(1)
    assert "producer=ios" in page.url
    for text, count in (('say "hi"', 1), ('"id":5', 11), (EMAIL, 0)):
        page.goto(page.url.partition("?")[0])
        page.keyboard.press("/")
        page.keyboard.type(text + "\n")
        expect(page.locator(".row-link")).to_have_count(count)
    assert len(site.console.read_logs("console scanned")) == scan_count


def test_message_highlights_the_failing_field_and_reveal_is_audited(site, page):
    site.add_dead_letters([make_body(1, amount="9.50")], headers={"contact": EMAIL})
    site.open_group(page)
    page.keyboard.press("j")
    expect(page.locator(".row-link")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".line.invalid")).to_have_text(re.compile('"amount".*must be number'))
    assert EMAIL not in page.content()
    click_button(page, "Reveal")
    expect(page.locator("#body")).to_contain_text(EMAIL)
    assert site.console.read_logs("revealed")[-1]["by"] == site.operator[0]


def test_replay_acts_only_on_previewed_messages_and_reports_the_rest(site, page):
    site.add_dead_letters([make_body(1), make_body(2), make_body(3, amount=-1)])
    site.open_group(page)
    click_button(page, "Replay")
    expect(page.locator("#outcome")).to_have_text("2 will be replayed")
    assert site.environment.get_queue_depth("billing") == 0
    site.add_dead_letters([make_body(1), make_body(4)])
    confirm_action(page, "replay", 2)
    expect(page.locator("#remaining")).to_contain_text("still invalid: /amount")
    messages = site.environment.consume_messages("billing", 2)
    assert [body.decode() for _, _, body in messages] == [make_body(1), make_body(2)]
    assert messages[0][1].headers["x-gate-replay-by"] == site.operator[0]
    assert sorted(get_order_ids(site.environment.consume_messages("orders.dead", 3))) == [1, 3, 4]


def test_edit_validates_while_typing_and_keeps_masked_values(site, page):
    site.add_dead_letters([make_body(2**53 + 1, amount="9.50")])
    site.open_group(page)
    page.locator(".row-link").click()
    page.get_by_role("link", name="Edit and replay").click()
    editor = page.get_by_label("Body")
    text = editor.input_value()
    assert EMAIL not in text
    for old, new, expected_text in (
        ('"9.50"', "9.", "not JSON"),
        ('"***"', '"eve@example.com"', "/email is not correctable"),
        ('"9.50"', "-1", "must be at least 0"),
        ('"9.50"', "9.5", "The message is valid"),
    ):
        editor.fill(text.replace(old, new))
        expect(page.locator("#validation")).to_contain_text(expected_text)
    click_button(page, "Preview replay")
    confirm_action(page, "replay", 1)
    [(_, _, body)] = site.environment.consume_messages("billing", 1)
    assert json.loads(body) == json.loads(make_body(2**53 + 1))


def test_transform_previews_masked_changes_and_corrects_the_group(site, page):
    site.add_dead_letters([make_body(n, amount="9.50") for n in range(3)])
    site.open_group(page)
    page.get_by_role("link", name="Transform").click()
    page.get_by_label("jq expression").fill(".amount |= (")
    click_button(page, "Preview replay")
    expect(page.get_by_role("alert")).to_contain_text("syntax error")
    page.get_by_role("link", name="Change the transform").click()
    page.get_by_label("jq expression").fill(".amount |= tonumber | .note = .email")
    click_button(page, "Preview replay")
    expect(page.locator(".line.removed")).to_have_text('- /amount: "9.50"')
    assert EMAIL not in page.content()
    confirm_action(page, "replay", 3)
    bodies = [json.loads(body) for _, _, body in site.environment.consume_messages("billing", 3)]
    assert bodies == [json.loads(make_body(n, note=EMAIL)) for n in range(3)]


def test_export_then_discard_are_audited_and_empty_the_overview(site, page):
    site.add_dead_letters([make_body(1), make_body(2)])
    site.open_group(page)
    group_url = page.url
    click_button(page, "Export")
    confirm_action(page, "export", 2)
    with page.expect_download() as download:
        click_button(page, "Download")
    lines = map(json.loads, download.value.path().read_text().splitlines())
    bodies = [base64.b64decode(line["stored"]["body"]).decode() for line in lines]
    assert bodies == [make_body(1), make_body(2)]
    page.goto(group_url)
    click_button(page, "Discard")
    confirm_action(page, "discard", 2)
    page.get_by_role("link", name="Go to the overview").click()
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    assert site.environment.get_queue_depth("orders.dead") == 0
    for event in ("exported", "discarded"):
        record = site.console.read_logs(f"{event} in all")[-1]
        assert (record["by"], record[event]) == (site.operator[0], 2)


def test_confirmation_checks_the_permission_again(site, page):
    login = site.create_login("temporary", write="^orders$", read=".*")
    site.add_dead_letters([make_body(1)])
    site.open_group(page, login)
    click_button(page, "Discard")
    expect(page.locator("#outcome")).to_have_text("1 will be discarded")
    site.environment.set_permissions(login[0], write="^$")
    click_button(page, "Confirm discard")
    expect(page.get_by_role("alert")).to_contain_text("lacks write permission")
    assert site.environment.get_queue_depth("orders.dead") == 1


def start_slow_replay(site, page):
    site.add_dead_letters([make_body(n) for n in range(300)])
    site.open_group(page)
    page.get_by_role("link", name="Transform").click()
    page.get_by_label("Maximum messages per second").fill("5")
    click_button(page, "Preview replay")
    click_button(page, "Confirm replay")
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"[1-9]\d* of 300 replayed"))


def test_cancel_stops_a_running_replay_without_loss_or_duplicates(site, page):
    start_slow_replay(site, page)
    click_button(page, "Cancel")
    expect(page.locator("#remaining")).to_contain_text("the action was cancelled")
    count = int(page.locator("#outcome .figure").inner_text())
    replayed = site.environment.consume_messages("billing", count)
    remaining = site.environment.consume_messages("orders.dead", 300 - count)
    assert remaining
    assert get_order_ids(replayed + remaining) == list(range(300))


def test_markup_in_a_message_stays_text_on_every_page(site, page):
    site.add_dead_letters(
        [make_body(1, **{"note": MARKUP + "\u202e", MARKUP: 1})],
        headers={MARKUP: MARKUP},
        properties={"app_id": MARKUP, "message_id": MARKUP},
        error=MARKUP,
        routing_key=MARKUP,
    )
    site.add_dead_letters([MARKUP], type=MARKUP, reason=MARKUP)

    def assert_markup_is_text():
        expect(page.locator("main")).to_contain_text("<img class=injected")
        assert page.locator(".injected, main script").count() == 0

    site.open_group(page)
    assert_markup_is_text()
    for path in ("/", "/messages", f"/messages?contains={MARKUP}"):
        page.goto(site.console.url + path)
        assert_markup_is_text()
    click_button(page, "Discard")
    expect(page.locator("#outcome")).to_be_visible()
    assert_markup_is_text()
    page.go_back()
    page.locator(".row-link").click()
    expect(page.locator("#body")).to_contain_text("\\u202e")
    assert_markup_is_text()
    page.get_by_role("link", name="Edit and replay").click()
    assert json.loads(page.get_by_label("Body").input_value())["note"] == MARKUP + "\u202e"
    assert_markup_is_text()


def test_schema_page_validates_a_pasted_message_and_the_theme_persists(site, page):
    site.log_in(page, site.viewer, "/schemas")
    page.get_by_role("link", name="order.created").click()
    expect(page.locator(".document")).to_contain_text('"minimum": 0')
    for text, expected_text in (('{"id": 1}', "lacks the property"), (make_body(1), "is valid")):
        page.get_by_label("Payload").fill(text)
        expect(page.locator("#validation")).to_contain_text(expected_text)
    click_button(page, "Switch theme")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_kill_during_a_replay_loses_nothing(site, page):
    start_slow_replay(site, page)
    site.console.kill()
    environment = site.environment
    wait_until(lambda: sum(map(environment.get_queue_depth, ("billing", "orders.dead"))) >= 300)
    site.console.start()
    [group] = site.scan_groups()
    assert 0 < group["count"] < 300
    assert site.post_action("replay", group, site.operator).parse_json()["ok"]
    assert set(get_order_ids(environment.drain_queue("billing"))) == set(range(300))
    assert environment.get_queue_depth("orders.dead") == 0


def test_path_prefix_applies_to_links_assets_and_actions(site, page):
    site.add_dead_letters([make_body(1)])
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with ConsoleProcess(site.settings_file, "--path-prefix", "/ops/gate/") as console:
        page.goto(f"{console.url}/ops/gate")
        page.get_by_label("User name").fill(site.operator[0])
        page.get_by_label("Password").fill(site.operator[1])
        click_button(page, "Log in")
        page.locator(".row-link").click()
        click_button(page, "Replay")
        confirm_action(page, "replay", 1)
    assert all(url.startswith(f"{console.url}/ops/gate") for url in urls)
