"""Lists a tar's members.

`tarfile` is several times slower, and takes a damaged or missing header for the end of the file.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import adler32

from nra_reader.limits import MAX_MEMBER_BYTES, MiB

BLOCK = 512
FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER = b"0125"
_RECORD = 20 * BLOCK
_ZEROS = bytes(BLOCK)
_PAX, _PAX_OF_SUN, _PAX_FOR_ALL, _LONG_NAME, _LONG_LINK, _SPARSE = b"xXgLKS"
_EXTENSIONS = (_PAX, _PAX_OF_SUN, _PAX_FOR_ALL, _LONG_NAME, _LONG_LINK)
_MAX_EXTENSION_BYTES = MiB
_MAX_PADDING_BYTES = 256 * MiB

_MAX_STRETCHES = 1_000_000


class TarEntry(NamedTuple):
    kind: int
    name: bytes
    # Where the member's content starts in the tar, and its length there. `size` is larger for a sparse member.
    start: int
    stored_size: int
    size: int
    link: bytes
    # For a sparse member, the start and length of each stretch that is stored.
    stretches: list[tuple[int, int]] | None


class TarDamage(Exception):
    """A tar is malformed or cut short at the header that starts at `offset`."""

    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(cause)
        self.offset = offset


def members(file: BinaryIO, most: int = MAX_MEMBER_BYTES) -> Iterator[TarEntry]:
    """Yield each member of a tar, once its content is known to be all there.

    The file is read forwards only, so it may be a compressed stream. Raise TarDamage if the tar is damaged, or if a
    member claims over `most` bytes.
    """
    offset = 0
    extended: dict[bytes, bytes] = {}
    read = file.read
    header = read(BLOCK)
    while header != _ZEROS:
        kind, size = _checked_header(header, offset)
        start = offset + BLOCK
        # An extended header is no member. It holds a long name, or other attributes, for the member that follows.
        if kind in _EXTENSIONS:
            if size > _MAX_EXTENSION_BYTES:
                raise TarDamage(offset, f"an extended header claims {size:,} bytes")
            padded_size = size + -size % BLOCK
            content = read(padded_size)[:size]
            if kind in (_PAX, _PAX_OF_SUN):
                extended |= _pax_records(content, offset)
            elif kind != _PAX_FOR_ALL:
                attribute = b"path" if kind == _LONG_NAME else b"linkpath"
                extended[attribute] = content.partition(b"\0")[0]
            offset = start + padded_size
            header = read(BLOCK)
            continue
        name = header[:100].partition(b"\0")[0]
        # The ustar format keeps the start of a long path in a prefix field.
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        link = header[157:257].partition(b"\0")[0] if header[157] else b""
        sparse_map = None
        whole_size = 0
        if extended:
            name = extended.get(b"path", name)
            link = extended.get(b"linkpath", link)
            if b"size" in extended:
                size = _number(extended[b"size"], 10, offset)
            stated_size = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
            if stated_size:
                name = extended.get(b"GNU.sparse.name", name)
                whole_size = _number(stated_size, 10, offset)
                sparse_map, map_bytes = _pax_sparse_map(extended, file, size, offset)
                start = start + map_bytes
                size = size - map_bytes
            extended = {}
        if kind == _SPARSE:
            sparse_map, map_bytes = _gnu_sparse_map(header, file, offset)
            kind = FILE
            start = start + map_bytes
            whole_size = _numeric_field(header[483:495], offset)
        # Three type flags mean a regular file. Old tars use them for a folder too, and mark that only by its slash.
        if kind in b"\x0007":
            kind = FOLDER if name.endswith(b"/") else FILE
        # Links, devices, folders and pipes have no content, whatever size they state.
        if kind in b"123456":
            size = 0
        if max(size, whole_size) > most:
            raise TarDamage(offset, f"a member claims {max(size, whole_size):,} bytes, over the limit of {most:,}")
        next_offset = start + size + -size % BLOCK
        # One read takes the last byte of this member and the next header, and so shows that both are there.
        skip(file, next_offset - start - 1)
        last_byte_count = 1 if size else 0
        last_byte_and_header = read(last_byte_count + BLOCK)
        if size and not last_byte_and_header:
            raise TarDamage(offset, "it is cut short within a member")
        if sparse_map is None:
            yield TarEntry(kind, name, start, size, size, link, None)
        else:
            yield TarEntry(kind, name, start, size, whole_size, link, _stretches(sparse_map, size, whole_size, offset))
        offset = next_offset
        header = last_byte_and_header[last_byte_count:]
    _require_end(file, offset)


def skip(file: BinaryIO, count: int) -> None:
    """Move `count` bytes forward in a stream: by seeking where that is possible and pays, and else by reading."""
    if count > 4096 and file.seekable():
        file.seek(count, io.SEEK_CUR)
        return
    while count > 0 and (passed := len(file.read(min(count, MiB)))):
        count -= passed


def _checked_header(header: bytes, offset: int) -> tuple[int, int]:
    """Verify a header's checksum, and return its type flag and its size field. `offset` is where the header starts."""
    if len(header) < BLOCK:
        cause = "it is cut short" if offset else "it is too short to be a tar file"
        raise TarDamage(offset, cause)
    # The checksum is the sum of the header's bytes, with its own field taken as spaces. Adler-32's low half is that sum
    # plus one, modulo 65521, and is much quicker to take than `sum`.
    total = (adler32(header[156:], adler32(header[:148])) & 0xFFFF) - 1 + 8 * ord(" ")
    try:
        stated = int(header[148:156].partition(b"\0")[0], 8)
    except ValueError:
        stated = -1
    difference = stated - total
    is_valid = difference % 65521 == 0
    if not is_valid:
        # Some old tars add the bytes up as signed.
        high_bytes = sum(byte > 127 for byte in header)
        is_valid = (difference + 256 * high_bytes) % 65521 == 0
    if stated < 0 or not is_valid:
        cause = "a header fails its checksum" if offset else "it does not start like a tar file"
        raise TarDamage(offset, cause)
    return header[156], _numeric_field(header[124:136], offset)


def _numeric_field(digits: bytes, offset: int) -> int:
    """Parse a number in a tar header: octal digits, or GNU's big-endian binary after the byte 0x80."""
    if digits[:1] == b"\x80":
        return int.from_bytes(digits[1:], "big")
    return _number(digits.partition(b"\0")[0].strip() or b"0", 8, offset)


def _gnu_sparse_map(header: bytes, file: BinaryIO, offset: int) -> tuple[list[int], int]:
    """Read the map of a sparse member in the old GNU format.

    Return the map's numbers, which are starts and lengths in turn, and how many bytes of it follow the header.
    """
    fields = bytearray(header[386:482])
    map_bytes = 0
    has_more = header[482]
    while has_more:
        block = file.read(BLOCK)
        if len(block) < BLOCK or len(fields) > 24 * _MAX_STRETCHES:
            raise TarDamage(offset, "the map of a sparse member is cut short or too long")
        fields += block[:504]
        map_bytes = map_bytes + BLOCK
        has_more = block[504]
    return [_numeric_field(bytes(fields[start : start + 12]), offset) for start in range(0, len(fields), 12)], map_bytes


def _pax_sparse_map(extended: dict[bytes, bytes], file: BinaryIO, size: int, offset: int) -> tuple[list[int], int]:
    """Read the map of a sparse member in the pax format.

    Return the map's numbers, which are starts and lengths in turn, and how many bytes of the member's content it takes.
    Before version 1 the map is in the extended header. From then on it is lines at the start of the content, the first
    of which counts the stretches.
    """
    if b"GNU.sparse.major" not in extended:
        return [_number(digits, 10, offset) for digits in extended.get(b"GNU.sparse.map", b"0,0").split(b",")], 0
    text = bytearray()
    lines = 0
    lines_needed = 1
    while lines < lines_needed:
        block = file.read(BLOCK)
        if len(block) < BLOCK or len(text) + BLOCK > size or lines_needed > 2 * _MAX_STRETCHES:
            raise TarDamage(offset, "the map of a sparse member is cut short or too long")
        text += block
        lines += block.count(b"\n")
        stretch_count = _number(bytes(text[:20]).partition(b"\n")[0], 10, offset)
        lines_needed = 1 + 2 * stretch_count
    return [_number(digits, 10, offset) for digits in bytes(text).split(b"\n")[1:lines_needed]], len(text)


def _stretches(numbers: list[int], stored_size: int, size: int, offset: int) -> list[tuple[int, int]]:
    """Return a sparse map as (start, length) pairs. Raise if they overlap, or do not add up to the stored size."""
    stretches = [stretch for stretch in zip(numbers[::2], numbers[1::2], strict=False) if stretch[1]]
    starts = [*(start for start, _ in stretches), size]
    overlap = any(sum(stretch) > following for stretch, following in zip(stretches, starts[1:], strict=True))
    if overlap or sum(length for _, length in stretches) != stored_size:
        raise TarDamage(offset, "the map of a sparse member does not fit it")
    return stretches


def _number(digits: bytes, base: int, offset: int) -> int:
    """Parse an unsigned number, or raise TarDamage for the header at `offset`."""
    try:
        if digits.isdigit():
            return int(digits, base)
    except ValueError:
        pass
    raise TarDamage(offset, "a header holds a malformed number")


def _pax_records(content: bytes, offset: int) -> dict[bytes, bytes]:
    """Parse a pax extended header, whose records are lines of the form `LENGTH KEY=VALUE`."""
    records: dict[bytes, bytes] = {}
    position = 0
    while position < len(content) and content[position]:
        space = content.find(b" ", position, position + 12)
        length_digits = content[position:space] if space > 0 else b""
        end = position + _number(length_digits, 10, offset)
        if end <= space or content[end - 1 : end] != b"\n":
            raise TarDamage(offset, "an extended header is malformed or cut short")
        key, _, value = content[space + 1 : end - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            # The first version of the sparse format repeats these two keys. They are gathered into one map, as the next
            # version writes it.
            key = b"GNU.sparse.map"
            value = b",".join(filter(None, [records.get(key), value]))
        records[key] = value
        position = end
    return records


def _require_end(file: BinaryIO, offset: int) -> None:
    """Raise unless only padding of zeros follows the tar's end at `offset`.

    Reading to the end also makes a compressed stream verify its checksum.
    """
    for _ in range(_MAX_PADDING_BYTES // MiB):
        rest = file.read(MiB)
        # An empty tar is one record of zeros. A longer file of nothing but zeros is a download that never arrived.
        if not offset and len(rest) >= _RECORD:
            break
        if not rest:
            return
        if rest.strip(b"\0"):
            raise TarDamage(offset, "more data follows its end: part of it is zeroed, or two tars were joined")
    raise TarDamage(offset, "it holds zeros where members should be")
