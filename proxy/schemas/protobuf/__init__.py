"""Protobuf: the wire format, the JSON form, protovalidate rules and compatibility."""
