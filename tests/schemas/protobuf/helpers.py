"""Schemas and encoders for the Protobuf tests."""

from google.protobuf.message_factory import GetMessageClass

from proxy.registry.file_registry import read_registry
from proxy.schemas.protobuf.descriptors import load_bundle
from tests.validation.helpers import write_files

HEADER = 'syntax = "proto3"; package shop; import "buf/validate/validate.proto";\n'
MONEY = HEADER + "message Money { int64 cents = 1 [(buf.validate.field).int64.gt = 0]; }"
ORDER = (
    HEADER
    + """import "shop/money.proto"; import "google/protobuf/any.proto";
import "google/protobuf/timestamp.proto";
message Order {
  message Line { string sku = 1; Money unit_price = 2; string note = 3 [debug_redact = true]; }
  enum State { NEW = 0; PAID = 1; }
  string order_id = 1 [(buf.validate.field).string.min_len = 2];
  repeated Line lines = 2;
  map<string, Money> fees = 3;
  string card = 4 [debug_redact = true, (buf.validate.field).cel = {
    id: "card.length", expression: "size(this) > 16 ? 'too long: ' + this : ''"}];
  repeated int32 codes = 5;
  Order parent = 6;
  State state = 7;
  google.protobuf.Timestamp created_at = 8;
  google.protobuf.Any extra = 9;
  optional int32 divisor = 10 [(buf.validate.field).cel = {
    id: "divides", message: "must divide 10", expression: "10 % this == 0"}];
}"""
)
LEGACY = """syntax = "proto2"; package shop;
message Legacy {
  enum Kind { A = 1; }
  required int32 id = 1;
  repeated Legacy children = 2;
  optional group Detail = 3 { optional string text = 4; }
  optional Kind kind = 5;
  extensions 100 to 110;
}
extend Legacy { optional string remark = 100; }"""
EDITION = """edition = "2023"; package shop;
message Modern {
  int32 id = 1 [features.field_presence = LEGACY_REQUIRED];
  Modern child = 2 [features.message_encoding = DELIMITED];
}"""
SOURCES = {
    "shop/money.proto": MONEY,
    "shop/order.proto": ORDER,
    "legacy.proto": LEGACY,
    "modern.proto": EDITION,
}
UNKNOWN_FIELD = b"\xf8\x07\x01"
"""Field 127 with the varint 1."""


def write_sources(directory, sources=SOURCES):
    return write_files(directory, {name: text.encode() for name, text in sources.items()})


def load_message_class(directory, type_name="shop.Order"):
    """Return the class of Google's Python runtime for a type in `directory`."""
    definition = read_registry(directory)[type_name][""]
    return GetMessageClass(load_bundle(definition.bundle).get_default_message(definition))


def encode_record(number, content):
    """Return a length-delimited field whose number is below 16."""
    length, size = b"", len(content)
    while size > 0x7F:
        length, size = length + bytes([size & 0x7F | 0x80]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


ORDER_ID = encode_record(1, b"o1")
