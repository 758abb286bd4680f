"""Protobuf files of any size: find their payloads, and write them around payloads."""
