"""A loopback implementation of Confluent's Schema Registry API, with failure injection."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def make_error_response(code):
    return int(str(code)[:3]), {"error_code": code, "message": "see error_code"}


def get_context(subject):
    return subject.split(":")[1] if subject.startswith(":") else "."


class FakeSchemaRegistry:
    def __init__(self, base_path="", tls=None, page_size=1000):
        self.base_path, self.page_size = base_path, page_size
        self.rows = []
        """The registered schemas. Set a row's `deleted` key to soft-delete it."""
        self.requests = []
        self.authorization = None
        self.last_headers = {}
        self.response_override = lambda path: None
        """Returns the status, body and optional headers that replace the response, or None."""
        self.response_gate = threading.Event()
        """Requests block while this event is not set."""
        self.response_gate.set()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._create_handler_class(), False)
        self._http.request_queue_size = 256
        self._http.handle_error = lambda *_: None
        self._http.server_bind()
        self._http.server_activate()
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._http.server_port}{base_path}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.response_gate.set()
        self._http.shutdown()
        self._http.server_close()

    def register_schema(self, subject, schema, kind="JSON", references=()):
        row = {
            "subject": subject,
            "version": 1 + sum(other["subject"] == subject for other in self.rows),
            "id": 1
            + sum(get_context(other["subject"]) == get_context(subject) for other in self.rows),
            "guid": str(uuid.uuid4()),
            "schema": schema if isinstance(schema, str) else json.dumps(schema),
        }
        if kind:
            row["schemaType"] = kind
        if references:
            fields = ("name", "subject", "version")
            row["references"] = [
                dict(zip(fields, reference, strict=True)) for reference in references
            ]
        self.rows.append(row)
        return row

    def start_outage(self, status=503):
        self.response_override = lambda path: (status, "<html>Unavailable</html>")

    def end_outage(self):
        self.response_override = lambda path: None
        self.response_gate.set()

    def _build_response(self, target, authorization):
        parts = urlsplit(target)
        self.requests.append(parts.path)
        self.response_gate.wait()
        if override := self.response_override(parts.path):
            return override
        if self.authorization not in (None, authorization):
            return make_error_response(401)
        if not parts.path.startswith(self.base_path + "/"):
            return make_error_response(404)
        query = {key: values[0] for key, values in parse_qs(parts.query).items()}
        offset, limit = int(query.get("offset", 0)), int(query.get("limit", -1))
        page = slice(offset, offset + (self.page_size if limit < 0 else min(limit, self.page_size)))
        live_rows = [row for row in self.rows if query.get("deleted") or not row.get("deleted")]
        match [
            unquote(segment) for segment in parts.path.removeprefix(self.base_path).split("/")[1:]
        ]:
            case ["subjects"]:
                return 200, sorted({row["subject"] for row in live_rows})[page]
            case ["subjects", subject, "versions", *version]:
                rows = [row for row in live_rows if row["subject"] == subject]
                if not rows:
                    return make_error_response(40401)
                if not version:
                    return 200, [row["version"] for row in rows][page]
                if version != ["latest"]:
                    rows = [row for row in rows if [str(row["version"])] == version]
                return (200, rows[-1]) if rows else make_error_response(40402)
            case ["schemas", "ids" | "guids" as kind, value, *subpath]:
                rows = [row for row in self.rows if str(row[kind[:-1]]) == value]
                if kind == "ids":
                    context = get_context(query.get("subject", ""))
                    rows = [row for row in rows if get_context(row["subject"]) == context]
                if not rows:
                    return make_error_response(40403)
                if subpath == ["ids"]:
                    return 200, [
                        {"context": get_context(row["subject"]), "id": row["id"]} for row in rows
                    ]
                if subpath == ["versions"]:
                    rows = [row for row in rows if row in live_rows]
                    return 200, [{key: row[key] for key in ("subject", "version")} for row in rows]
                omitted_keys = ("subject", "version", "id")
                return 200, {
                    key: field for key, field in rows[0].items() if key not in omitted_keys
                }
        return make_error_response(404)

    def _create_handler_class(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                server.last_headers = self.headers
                status, body, *headers = server._build_response(
                    self.path, self.headers["Authorization"]
                )
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.send_header("Content-Length", str(len(data)))
                for name, value in (headers[0] if headers else {}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        return Handler
