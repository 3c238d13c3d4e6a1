"""The header of a WebSocket frame that a server sends (RFC 6455, section 5.2)."""

FINAL, RESERVED, CONTROL = 0x80, 0x70, 0x08  # in its first byte
MASKED = 0x80  # in its second


def frame_sizes(data: memoryview) -> tuple[int, int] | None:
    """The size of an unmasked header and the length of its payload; None if the header is not all there."""
    if len(data) < 2:
        return None
    length = data[1] & 0x7F
    size = {126: 4, 127: 10}.get(length, 2)
    if len(data) < size:
        return None
    return size, length if size == 2 else int.from_bytes(data[2:size])
