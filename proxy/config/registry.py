"""Schema registry settings."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, override
from urllib.parse import urlsplit

from msgspec import field

from proxy.config.field_types import (
    Duration,
    File,
    Secret,
)
from proxy.config.model import Bounds, SettingsModel, ValueFormat
from proxy.config.tls import TlsSettings


def _validate_accepted_versions(value: Any) -> Any:
    is_version_list = isinstance(value, list) and all(
        re.fullmatch(r"[vV]?[0-9]+(\.[0-9]+)*", str(version)) for version in value
    )
    if not (value in ("any", "latest") or (is_version_list and value)):
        raise ValueError("expected any, latest, or a list of version numbers such as [2, 3]")
    if is_version_list and any(isinstance(version, float) for version in value):
        raise ValueError(
            'put a version with a dot in quotes, such as "1.10"; YAML parses 1.10 as the float 1.1'
        )
    return value


def _validate_url(value: str) -> str:
    try:
        parts = urlsplit(value)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment:
        raise ValueError("expected a URL such as https://registry.example or http://registry:8081")
    return value.rstrip("/")


def _validate_subject_template(value: str) -> str:
    if value.count("{type}") != 1:
        raise ValueError("must contain {type} exactly once, such as {type}-value")
    return value


def _validate_headers(headers: dict[str, Secret]) -> dict[str, Secret]:
    for name, value in headers.items():
        if not re.fullmatch(r"[-\w!#$%&'*+.^`|~]+", name, re.ASCII):
            raise ValueError(f"{name!r} is not an HTTP header name")
        if name.lower() == "authorization":
            raise ValueError("set username or token instead of the Authorization header")
        if not value.isprintable():
            raise ValueError(f"the value of the header {name!r} is not one line of text")
    return headers


_VERSIONS_FORMAT = ValueFormat(
    _validate_accepted_versions,
    "`any`, `latest`, list of string, integer",
    frozendict(
        anyOf=(
            frozendict(enum=("any", "latest"), type="string"),
            frozendict(items=frozendict(type=("string", "integer")), type="array"),
        )
    ),
)
AcceptedVersions = Annotated[Literal["any", "latest"] | list[str | int], _VERSIONS_FORMAT]


def _check_has_path(value: Path | list[Path]) -> Path | list[Path]:
    if not value:
        raise ValueError("expected a path, or a list of paths such as [schemas, api.yaml]")
    return value


class RegistrySettings(SettingsModel):
    path: Annotated[Path | list[Path], _check_has_path] | None = None
    """One path or a list: directories of schema files, AsyncAPI or OpenAPI documents, or a
    BabelQueue `registry.json`."""
    url: Annotated[str, _validate_url] | None = None
    """Instead of `path`: the URL of a Confluent-compatible schema registry."""
    engine: Literal["jsonschema-rs", "fastjsonschema"] = "jsonschema-rs"
    """The JSON Schema validation library."""
    versions: dict[str, AcceptedVersions] = {}
    """The accepted versions of each type: `any` (the default), `latest` or a list."""
    ignore_formats: list[str] = []
    """Formats that are annotations only, such as `date-time` for timestamps without an offset."""
    ignore_keywords: list[str] = []
    """Schema keys that resemble a misspelled keyword and are intended, such as `Type`."""
    refresh: Duration = 60.0
    """The interval at which cached types are refetched from `url`. Changes under `path` are
    detected sooner."""
    subject: Annotated[str, _validate_subject_template] = "{type}"
    """The template that maps a type to its subject at `url`, such as `{type}-value`."""
    subjects: dict[str, str] = {}
    """The subject of each type that does not follow the `subject` template."""
    username: str | None = None
    """The user name for Basic authentication at `url`."""
    password: Secret | None = None
    """The password for Basic authentication."""
    password_file: File | None = None
    """A file that contains the password. The gate rereads it for each request."""
    token: Secret | None = None
    """The token for Bearer authentication at `url`."""
    token_file: File | None = None
    """A file that contains the token. The gate rereads it for each request."""
    headers: Annotated[dict[str, Secret], _validate_headers] = {}
    """Extra HTTP headers for each request to `url`, such as `target-sr-cluster`."""
    tls: TlsSettings = field(default_factory=TlsSettings)
    """Certificates for an `https://` URL."""
    timeout: Duration = 5.0
    """The timeout for one request to `url`."""
    requests_per_second: Annotated[int, Bounds(1, 10_000)] = 25
    """The maximum rate of requests from one gate process to `url`."""
    cache_size: Annotated[int, Bounds(1)] = 10_000
    """The maximum number of cached types and schema ids from `url`."""
    cache_directory: Path | None = None
    """Where `run` stores the schemas from `url`, for a restart during an outage. The default is
    `amqp-gate` in `$XDG_CACHE_HOME` or `~/.cache`."""

    @override
    def check_consistency(self) -> None:
        if (self.path is None) == (self.url is None):
            raise ValueError("set either path or url, but not both")
        if (self.password and self.password_file) or (self.token and self.token_file):
            raise ValueError(
                "set password or password_file, and token or token_file, but not both of a pair"
            )
        if (self.password or self.password_file) and self.username is None:
            raise ValueError("a password requires a username")
        uses_basic_auth = self.username is not None or "@" in urlsplit(self.url or "").netloc
        if uses_basic_auth and (self.token or self.token_file):
            raise ValueError("set either a username or a token, not both")
        if self.tls != TlsSettings() and not (self.url or "").lower().startswith("https:"):
            raise ValueError("tls requires an https:// url")

    @property
    def paths(self) -> list[Path]:
        """The distinct entries of `path`. Empty if `url` is set."""
        paths = self.path if isinstance(self.path, list) else [self.path]
        return list(dict.fromkeys(filter(None, paths)))

    def get_accepted_versions(self, name: str) -> Literal["any", "latest"] | list[str]:
        """Return the `versions` setting for the message type `name`."""
        accepted = self.versions.get(name, "any")
        return accepted if isinstance(accepted, str) else [str(version) for version in accepted]
