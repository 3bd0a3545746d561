"""The profiled cause that the report prints beside a missed target, by the target's figure."""

_COLD_CACHES = (
    "Each message wakes the gate with cold CPU caches. At 500 msg/s: interpreter 46%, kernel 22%,"
    " engine 16%"
)
_COMMAND_IMPORTS = "Imports are about 70%: the gate's modules, asyncio with ssl, ruamel.yaml, click"
_DLQ_LIST = "Decoding and encoding headers is 35% of the CPU, and revalidating 18%"

CAUSES = frozendict(
    {
        **{f"rate-{rate} gate cpu": _COLD_CACHES for rate in (100, 500, 1000)},
        "1kb gate cpu": "Engine 35%, duplicate-key check 12%, malloc and copies 9%",
        "envelope gate cpu": "As at 1 kB, plus a pass that extracts the payload",
        "gzip gate cpu": "As at 1 kB, plus zlib 18%",
        "tls gate cpu": "As at 1 kB, plus OpenSSL 5%",
        "500-types gate cpu": "As at 1 kB, plus learning each type's key order",
        "10-invalid gate cpu": "As at 1 kB, plus the invalid messages",
        "all-invalid gate cpu": (
            "Work that Node omits: locating the error 20%, duplicate-key check 17%, counting by"
            " producer and field 10%"
        ),
        "60kb gate cpu": "Engine 57%, duplicate-key check 18%",
        "1mb gate cpu": "Engine 53%, duplicate-key check 17%, kernel 12% with the worker's pipe",
        **dict.fromkeys(
            ["60kb-last gate cpu", "1mb-last gate cpu"],
            "At 60 kB: engine 55%, and about 12% for the scan for slow numbers",
        ),
        "protovalidate-60kb gate cpu": "Native code: upb 41%, protovalidate 21%",
        "protobuf-60kb gate cpu": "The wire-type check is two thirds of the time in upb",
        "avro-60kb gate cpu": "The Avro reader is Python, and visits every value",
        "1kb gate rate": "The broker saturates both cores, so validation takes CPU from it",
        "1kb gate rss": "Mapped libraries are 27 MiB, of which the engine is 9 and OpenSSL 4",
        "edge-blocking edge added": "Cold caches: interpreter 46%, kernel 25%, engine 13%",
        "5000-types gate ready": "Checking and linking schemas in Python; compiling is 12%",
        "commands version seconds": "Starting Python and importing click",
        "commands check seconds": _COMMAND_IMPORTS,
        "commands validate seconds": _COMMAND_IMPORTS,
        "dead-letters gate list": _DLQ_LIST,
        "dead-letters gate list_again": _DLQ_LIST,
    }
)
