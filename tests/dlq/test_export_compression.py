import gzip
import io

import pytest

from proxy.dlq.export import ExportError, read_export_file


def test_read_export_file_reports_gzip_compression():
    stream = io.BytesIO(gzip.compress(b'{"format": 1}\n'))
    with pytest.raises(ExportError, match="gzip-compressed; decompress it"):
        list(read_export_file(stream))
