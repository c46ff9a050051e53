import io

import pytest

from ray_slots.protocol import wire

MESSAGE = {"a": [b"\n\xff", {"b": b""}, "text with \0"], "c": b"last"}


def unpacked(data):
    stream = io.BytesIO(data)
    return wire.unpack(stream.readline(), stream.read), stream.read()


def test_bytes_travel_as_they_are():
    assert unpacked(wire.pack(MESSAGE) + b"next") == (MESSAGE, b"next")


def test_a_message_without_bytes_is_a_line_of_json():
    assert wire.pack({"op": "describe"}) == b'{"op": "describe"}\n'


def test_a_message_that_is_cut_short_is_not_taken_for_a_whole_one():
    with pytest.raises(EOFError):
        unpacked(wire.pack(MESSAGE)[:-1])
