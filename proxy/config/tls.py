"""TLS settings, for the broker and for a registry."""

import ssl
from functools import lru_cache
from typing import override

from proxy.config.field_types import (
    File,
)
from proxy.config.model import SettingsModel


class TlsSettings(SettingsModel):
    ca_file: File | None = None
    """The trusted CA certificates, in PEM format. Defaults to the system's CA store."""
    cert_file: File | None = None
    """The client certificate, in PEM format."""
    key_file: File | None = None
    """The client certificate's unencrypted private key, unless `cert_file` contains it."""

    @override
    def check_consistency(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires cert_file")
        if self.ca_file or self.cert_file:
            try:
                self.get_ssl_context()
            except OSError as error:
                raise ValueError(
                    f"cannot load the PEM certificates and private key: {error}"
                ) from None

    def get_ssl_context(self) -> ssl.SSLContext:
        """Return a context for the files' current content, so that rotation takes effect.

        Raises OSError if a file is unreadable or invalid.
        """
        files = (self.ca_file, self.cert_file, self.key_file)
        return _create_ssl_context(self, tuple(file.read_bytes() for file in files if file))


@lru_cache(maxsize=4)
def _create_ssl_context(tls: TlsSettings, _contents: tuple[bytes, ...]) -> ssl.SSLContext:
    """Cached, because loading the CA store is expensive. `_contents` is only a cache key."""
    context = ssl.create_default_context(cafile=tls.ca_file)
    if tls.cert_file:
        # An empty password keeps OpenSSL from prompting for one.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    return context
