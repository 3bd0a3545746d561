"""The child process that runs protoc, whose memory use and crashes must not affect the gate.

Its working directory has a directory for each job, with `sources/`, `descriptors.binpb` and
`roots.json`. For the root at index N it writes the bundle `N.binpb` or the errors `N.log` there.
Each root is compiled alone, so that two versions of one message type do not conflict.
"""

import json
import os
import resource
import sys
from importlib.resources import files
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.type import money_pb2
from grpc_tools import protoc

from proxy.schemas.protobuf.descriptors import create_bundle

_MEMORY_LIMIT_BYTES = 1 << 30
_CPU_LIMIT_SECONDS = 120


def main() -> None:
    """Compile each job."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, limit in (
        (resource.RLIMIT_DATA, _MEMORY_LIMIT_BYTES),
        (resource.RLIMIT_CPU, _CPU_LIMIT_SECONDS),
    ):
        if resource.getrlimit(kind)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(kind, (limit, limit))
    options = [
        "--proto_path=sources",
        f"--proto_path={files('grpc_tools') / '_proto'}",
        f"--proto_path=google/type={Path(money_pb2.__file__).parent}",
        "--descriptor_set_in=descriptors.binpb",
        "--descriptor_set_out=output.binpb",
        "--include_imports",
        "--include_source_info",
        "--retain_options",
    ]
    for directory in sorted(Path.cwd().iterdir()):
        os.chdir(directory)
        _compile_roots(options)


def _compile_roots(options: list[str]) -> None:
    for index, name in enumerate(json.loads(Path("roots.json").read_bytes())):
        with open(f"{index}.log", "wb") as log_file:
            os.dup2(log_file.fileno(), sys.stderr.fileno())
        if protoc.main(["protoc", *options, f"sources/{name}"]) == 0:
            output = FileDescriptorSet.FromString(Path("output.binpb").read_bytes())
            bundle = create_bundle({file.name: file for file in output.file}, name)
            Path(f"{index}.binpb").write_bytes(bundle)


if __name__ == "__main__":
    main()
