"""One virtual host and console that the console's tests share."""

import json
import re

from playwright.sync_api import expect

from tests.dlq.helpers import DEFAULT_QUORUM, make_gate_headers
from tests.environment import ORDER_SCHEMA, make_route

PASSWORD = "p%41ss:/@wörd"
EMAIL = "ada@example.com"
SCHEMA = ORDER_SCHEMA | {
    "properties": ORDER_SCHEMA["properties"]
    | {"note": {"type": "string"}, "email": {"x-gdpr-sensitive": True}}
}
QUEUES = ("orders.dead", "mail.dead", "billing", "mail")


def make_body(number, **fields):
    return json.dumps({"id": number, "amount": 9.5, "email": EMAIL, **fields})


class ConsoleSite:
    """The route `orders` to a topic exchange, a retry of the queue `mail`, and four users."""

    def __init__(self, environment):
        self.environment, self.console = environment, None
        environment.write_schema("order.created", SCHEMA)
        environment.bind_queue()
        for queue in ("orders.dead", "mail.dead", "mail"):
            environment.channel.queue_declare(queue, durable=True, arguments=DEFAULT_QUORUM)
        self.settings_file = environment.write_settings(
            routes=[make_route(correctable=["/amount", "/note"])],
            retries=[
                {
                    "name": "mail",
                    "queue": "mail",
                    "dead_letter": {"exchange": "mail.dlx", "queue": "mail.dead"},
                }
            ],
        )
        self.operator = self.create_login("operator", write="^(orders|mail)$", read=r"\.dead$")
        self.viewer = self.create_login("viewer", write="^$", read=r"^orders\.dead$")
        self.outsider = self.create_login("outsider", write=".*", read="^$")
        self.regional = self.create_login("regional", write="^orders$", read=r"\.dead$")
        environment.rabbitmq.call_management_api(
            *("PUT", "topic-permissions", environment.vhost, self.regional[0]),
            exchange="orders",
            write=r"\.eu$",
            read=".*",
        )

    def create_login(self, name, **permissions):
        name = f"{name}-{self.environment.vhost}"
        self.environment.rabbitmq.call_management_api(
            "PUT", "users", name, password=PASSWORD, tags=""
        )
        self.environment.set_permissions(name, configure="^$", **permissions)
        return name, PASSWORD

    def purge_queues(self):
        for queue in QUEUES:
            self.environment.channel.queue_purge(queue)

    def add_dead_letters(
        self, bodies, queue="orders.dead", headers=None, properties=None, **gate_headers
    ):
        depth = self.environment.get_queue_depth(queue)
        headers = make_gate_headers(route=queue.removesuffix(".dead"), **gate_headers) | (
            headers or {}
        )
        self.environment.publish_messages(bodies, "", queue, headers=headers, **properties or {})
        self.environment.wait_for_depth(queue, depth + len(bodies))

    def scan_groups(self):
        response = self.console.send_request("/api/v1/groups?refresh=true", login=self.operator)
        assert response.status == 200, response.text
        return response.parse_json()

    def post_action(self, action, group, login, dry_run=False):
        body = {"group": group["group"], "dry_run": dry_run}
        return self.console.send_request(f"/api/v1/{action}", login=login, json_body=body)

    def get_csrf_token(self, cookie):
        page = self.console.send_request("/actions", cookie).text
        return re.search('name="csrf_token" value="([^"]+)"', page)[1]

    def log_in(self, page, login, path="/"):
        page.goto(self.console.url + path)
        page.get_by_label("User name").fill(login[0])
        page.get_by_label("Password").fill(login[1])
        page.keyboard.press("Enter")

    def open_group(self, page, login=None):
        """Scan, log in, and open the page of the largest group."""
        self.log_in(page, login or self.operator, f"/groups/{self.scan_groups()[0]['group']}")
        expect(page.get_by_role("searchbox")).to_be_visible()
        expect(page.get_by_role("searchbox")).to_be_visible()
        page.wait_for_load_state()  # The keyboard shortcuts need the script.


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm_action(page, action, count):
    expect(page.locator("#outcome")).to_have_text(f"{count} will be {action}ed")
    click_button(page, f"Confirm {action}")
    expect(page.locator("#outcome")).to_have_text(f"{count} {action}ed")
