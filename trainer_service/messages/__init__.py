"""Conversions between plain data and protobuf messages."""
