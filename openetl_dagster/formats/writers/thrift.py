"""Takes apart Thrift's compact encoding, in which Parquet writes its footer, one level at a time.

Values stay bytes, so fields that a later version of Parquet adds pass through unchanged. Arrow cannot edit a footer.
"""

from collections.abc import Sequence

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Struct:
    def __init__(self, data: bytes) -> None:
        # By number, each field's type and bytes.
        self._fields: dict[int, tuple[int, bytes]] = {}
        position = number = 0
        while header := data[position]:
            number, position = number + (header >> 4), position + 1
            if header < 16:
                zigzag, position = _varint(data, position)
                number = zigzag >> 1
            start, position = position, _end(data, position, header & 15)
            self._fields[number] = header & 15, data[start:position]

    def __bytes__(self) -> bytes:
        pieces, last = [], 0
        for number, (type_, value) in sorted(self._fields.items()):
            is_near = number - last < 16
            pieces += [bytes([number - last << 4 | type_]) if is_near else bytes([type_]) + _pack(number << 1), value]
            last = number
        return b"".join([*pieces, b"\0"])

    def drop(self, *numbers: int) -> None:
        for number in numbers:
            self._fields.pop(number, None)

    def size(self, number: int) -> int:
        """A count or an offset, which is never negative. 0 if the field is missing."""
        return _varint(self._fields[number][1], 0)[0] >> 1 if number in self._fields else 0

    def set_size(self, number: int, value: int) -> None:
        self._fields[number] = _I64, _pack(value << 1)

    def struct(self, number: int) -> "Struct":
        return Struct(self._fields[number][1])

    def set_struct(self, number: int, value: "Struct") -> None:
        self._fields[number] = _STRUCT, bytes(value)

    def structs(self, number: int) -> list[bytes]:
        data, items = self._fields[number][1], []
        count, position = _list_header(data, 0)
        for _ in range(count):
            start, position = position, _end(data, position, _STRUCT)
            items.append(data[start:position])
        return items

    def set_structs(self, number: int, items: Sequence[bytes]) -> None:
        header = bytes([min(len(items), 15) << 4 | _STRUCT]) + (_pack(len(items)) if len(items) >= 15 else b"")
        self._fields[number] = _LIST, b"".join([header, *items])


def _end(data: bytes, position: int, type_: int) -> int:
    """Where the value that starts here ends."""
    if _I16 <= type_ <= _I64:
        while data[position] > 127:
            position += 1
        return position + 1
    if type_ == _STRUCT:
        while header := data[position]:
            position = _end(data, position + 1 if header > 15 else _end(data, position + 1, _I16), header & 15)
        return position + 1
    if type_ == _BINARY:
        return sum(_varint(data, position))
    if type_ in (_LIST, _SET):
        # A field's header holds its boolean, whereas in a list each takes a byte.
        item = max(data[position] & 15, _BYTE)
        count, position = _list_header(data, position)
        for _ in range(count):
            position = _end(data, position, item)
        return position
    if type_ not in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        raise ValueError("Parquet has no Thrift value of this type")
    return position + {_BYTE: 1, _DOUBLE: 8}.get(type_, 0)


def _list_header(data: bytes, position: int) -> tuple[int, int]:
    count = data[position] >> 4
    return _varint(data, position + 1) if count == 15 else (count, position + 1)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) > 127:
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1


def _pack(value: int) -> bytes:
    packed = bytearray()
    while value > 127:
        packed.append(value & 127 | 128)
        value >>= 7
    return bytes([*packed, value])
