import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.loader import SettingsError, load_settings
from proxy.config.topic_patterns import patterns_overlap

VALID_SETTINGS = """\
broker:
  url: amqp://gate:hunter2@localhost/
registry:
  path: schémas
routes:
  - name: orders
    queue: orders.inbound
    bind:
      - {exchange: front, routing_key: "order.#"}
    exchange: orders
    dead_letter: {exchange: dlx, queue: dead, owner: Équipe}
"""
SECOND_ROUTE = """\
  - name: second
    queue: second.inbound
    dead_letter: {exchange: dlx, queue: dead}
"""


@pytest.fixture
def load(tmp_path):
    def load_content(content):
        file = tmp_path / "gate.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(file)

    return load_content


@pytest.fixture
def load_errors(load):
    def collect_errors(content):
        with pytest.raises(SettingsError) as caught:
            load(content)
        assert "hunter2" not in str(caught.value)
        return [str(issue).partition("gate.yaml")[2] for issue in caught.value.issues]

    return collect_errors


def test_relative_paths_are_resolved_and_units_are_parsed(load, tmp_path):
    settings = load(
        VALID_SETTINGS + "    retry: {delays: [500ms, 1.5s, 5m]}\nlimits: {body: 2MiB}\n"
    )
    assert settings.registry.path == tmp_path / "schémas"
    assert (settings.routes[0].retry.delays, settings.limits.body) == ([0.5, 1.5, 300], 2**21)


@pytest.mark.parametrize(
    "content",
    [
        VALID_SETTINGS.encode("utf-8-sig"),
        VALID_SETTINGS.encode("utf-16"),
        VALID_SETTINGS.replace("\n", "\r\n"),
    ],
)
def test_bom_utf16_and_crlf_files_load_identically(load, content):
    assert load(content) == load(VALID_SETTINGS)


def test_variables_expand_in_values_and_cannot_inject_yaml(load, monkeypatch):
    monkeypatch.setenv("OWNER", "a: [b\n# c")
    monkeypatch.setenv("EMPTY", "")
    text = VALID_SETTINGS.replace("Équipe", '"${OWNER} $${KEPT}"') + "    prefetch: ${EMPTY:-7}\n"
    [route] = load(text).routes
    assert (route.dead_letter.owner, route.prefetch) == ("a: [b\n# c ${KEPT}", 7)


def test_all_errors_are_reported_together_with_line_numbers(load_errors):
    text = VALID_SETTINGS.replace("exchange: orders", "exchange: front")
    text += "    Mode: observe\n    retry:\n      delays: [2]\n    unknown_type: ${NOT_SET}\n"
    assert load_errors(text + SECOND_ROUTE) == [
        ":10: routes[0].exchange: route 'orders' forwards to its own inbound queue, "
        "creating a loop",
        ":12: routes[0].Mode: unknown key; the nearest is 'mode'",
        ":14: routes[0].retry.delays[0]: write a number and one of the units ms, s, m, h, d, "
        "such as 500ms or 2s",
        ":15: routes[0].unknown_type: the environment variable NOT_SET is not set",
        ":16: routes[1]: set exactly one of exchange and to_queue",
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", ": contains no settings"),
        (VALID_SETTINGS.encode("cp1252"), ": not UTF-8 text"),
        (VALID_SETTINGS.replace("  url: ", "  url: [ "), ":3: not valid YAML"),
        (VALID_SETTINGS.replace("  path", "\tpath"), ":4: not valid YAML"),
        (VALID_SETTINGS + "broker: {url: amqp://gate:hunter2@x}\n", ":12: duplicate key"),
        (VALID_SETTINGS.replace("amqp:", "http:"), ":2: broker.url: expected amqp://HOST"),
        (VALID_SETTINGS.replace("hunter2", "hunter2/#"), ":2: broker.url: "),
        (VALID_SETTINGS.replace("/\n", "/\n  tls: {}\n", 1), ":1: broker: tls is set"),
        (
            VALID_SETTINGS.replace("/\n", "/\n  password_file: no\n", 1),
            ":3: broker.password_file: cannot read",
        ),
        (
            VALID_SETTINGS.replace("    queue: orders.inbound\n", ""),
            ":6: routes[0]: missing required key 'queue'",
        ),
        (VALID_SETTINGS.replace("registry:\n  path: schémas\n", ""), ":1: missing key 'registry'"),
        (
            VALID_SETTINGS + "    mode: Observe\n",
            ":12: routes[0].mode: must be 'enforce' or 'observe'",
        ),
        (VALID_SETTINGS + "    type: body:kind\n", ":12: routes[0].type: expected property:type"),
        (
            VALID_SETTINGS + "    queue_arguments: {a: [1]}\n",
            ":12: routes[0].queue_arguments.a: must be a string",
        ),
        (
            VALID_SETTINGS
            + "    ordering_key: routing_key\n"
            + "    queue_arguments: {x-single-active-consumer: false}\n",
            ":6: routes[0]: ordered and ordering_key need x-single-active-consumer",
        ),
        (VALID_SETTINGS + "http: {listen: 9673}\n", ":12: http.listen: expected HOST:PORT"),
        (VALID_SETTINGS.replace("queue: dead", "queue: orders.inbound"), "dead letters would loop"),
        (
            VALID_SETTINGS.replace("exchange: dlx", "exchange: orders"),
            "this is the target exchange",
        ),
        (
            VALID_SETTINGS.replace("exchange: orders", "to_queue: orders.inbound"),
            "forwards to its own inbound queue",
        ),
        (
            VALID_SETTINGS + SECOND_ROUTE + "    bind: [{exchange: orders}]\n    exchange: front\n",
            "through 'second'",
        ),
        (
            VALID_SETTINGS + SECOND_ROUTE.replace("second\n", "orders\n") + "    exchange: x\n",
            "is named 'orders'",
        ),
        ("a: " + "[" * 3000 + "]" * 3000, ": YAML nesting or alias expansion exceeds the limit"),
        (
            "k0: &k0 [x]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12)),
            ": YAML nesting or alias expansion exceeds the limit",
        ),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_invalid_settings_error_names_the_cause(load_errors, content, expected):
    assert expected in load_errors(content)[0]


def test_opposite_routes_with_disjoint_keys_are_not_a_loop(load):
    reverse_route = (
        SECOND_ROUTE
        + "    bind: [{exchange: orders, routing_key: refund.*}]\n    exchange: front\n"
    )
    assert len(load(VALID_SETTINGS + reverse_route).routes) == 2


def matches_pattern(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(matches_pattern(pattern[1:], key[index:]) for index in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and matches_pattern(pattern[1:], key[1:])


patterns = st.lists(st.sampled_from("ab*#"), min_size=1, max_size=3)
ROUTING_KEYS = [format(n, "b")[1:].translate({48: "a", 49: "b"}) for n in range(1, 128)]


@given(patterns, patterns)
def test_patterns_overlap_exactly_when_a_key_matches_both(first, second):
    has_common_key = any(
        matches_pattern(first, key) and matches_pattern(second, key) for key in ROUTING_KEYS
    )
    assert patterns_overlap(".".join(first), ".".join(second)) == has_common_key
