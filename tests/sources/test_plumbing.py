"""The one rule for what is text, byte order marks, and each undocumented call that we make into a library."""

import gzip
import inspect
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from charset_normalizer.utils import identify_sig_or_bom

from nra_reader.errors import SourceError
from nra_reader.text import decode_text, is_text, stream_encoding
from nra_writer.formats import SNIFFED_BYTES, kind_by_content
from nra_writer.sources.containers.members import Member, open_member
from tests.support.sources import read, write, zipped

MARK = "\ufeff"
TEXT = "café\r\n字\r\n"
# The ways in which editors and converters save text with a mark. `iconv` doubles a mark that was there already.
SAVED_WITH_A_MARK = {
    "UTF-8": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: (MARK + text).encode("utf-16-be"),
    "UTF-16 with two marks": lambda text: (MARK + text).encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
}
each_mark = pytest.mark.parametrize("save", SAVED_WITH_A_MARK.values(), ids=SAVED_WITH_A_MARK)


@each_mark
def test_marked_text_is_text_wherever_its_pieces_are_cut(save):
    content = save(TEXT)
    assert all(is_text([content[:cut], content[cut:]]) for cut in range(4, len(content)))
    assert not is_text([content[:-1] + b"\xd8\xd8"])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (b"", {}, True),
        (TEXT.encode(), {}, True),
        (b"a later \0 is valid", {}, True),
        ("ab".encode("utf-16-le"), {"allowed_faults": 9}, False),
        ("ab".encode("utf-16-be"), {}, False),
        ("é".encode()[:1], {}, False),
        ("é".encode()[:1], {"is_whole": False}, True),
        ("café crème".encode("cp1252"), {"is_whole": False}, False),
        ("café crème".encode("cp1252"), {"allowed_faults": 1}, False),
        ("café crème".encode("cp1252"), {"allowed_faults": 2}, True),
    ],
)
def test_the_rule_for_text(content, options, expected):
    assert is_text([content], **options) is expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [(TEXT.encode(), True), ("café\n".encode("cp1252"), False), ("ab\n".encode("utf-16-le"), False)],
    ids=["UTF-8", "cp1252", "UTF-16 with no mark"],
)
def test_the_guess_the_check_and_the_splitter_agree(tmp_path, content, expected):
    write(tmp_path, {"a.txt": content})
    assert (kind_by_content(content)[0] == "text") is expected
    assert (not read(tmp_path, unit="file").noticed) is expected
    if expected:
        assert read(tmp_path, unit="line").rows
    else:
        with pytest.raises(SourceError, match=r"source\.encoding"):
            read(tmp_path, unit="line")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (TEXT.encode("utf-8-sig"), "text"),
        (b"x" * (SNIFFED_BYTES - 1) + "字".encode(), "text"),
        (b"caf\xe9 " + b"x" * SNIFFED_BYTES, "text"),
        (b"caf\xe9 " * SNIFFED_BYTES, "binary"),
        (b"", "binary"),
        (b"\x01\x01\0\0" * 9, "binary"),
        ("字字".encode("utf-16"), "binary"),
    ],
    ids=["marked", "a cut character", "a stray byte", "cp1252", "empty", "small numbers", "UTF-16"],
)
def test_only_utf8_with_no_nul_is_guessed_to_be_text(content, kind):
    assert kind_by_content(content)[0] == kind


def test_a_stray_byte_costs_only_its_line(tmp_path):
    result = read(write(tmp_path, {"a.txt": "café\n".encode() + b"\xff\n"}), unit="line")
    assert (result.rows, len(result.rejected)) == ([{"text": "café"}], 1)


@pytest.mark.parametrize("stated", [None, "cp1252"])
@each_mark
def test_a_stream_and_a_whole_file_give_the_same_text(save, stated):
    content = save(TEXT)
    encoding, skipped = stream_encoding(content, stated)
    assert content[skipped:].decode(encoding) == decode_text(content, stated or "utf-8") == TEXT


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.txt", "café\r\n", {"unit": "line"}),
        ("a.csv", "text\r\ncafé\r\n", {}),
        ("a.jsonl", '{"text": "café"}\r\n', {}),
        ("a.json", '[\r\n{"text": "café"}\r\n]', {}),
        ("a.xml", '<?xml version="1.0"?>\r\n<rows><row text="café"/></rows>', {"records": "row"}),
    ],
    ids=["lines", "CSV", "JSON Lines", "JSON", "XML"],
)
@each_mark
def test_no_reader_sees_the_mark(tmp_path, save, name, text, options):
    plain = write(tmp_path / "plain", {name: save(text)})
    packed = write(tmp_path / "packed", {f"{name}.gz": gzip.compress(save(text))})
    assert read(plain, **options).rows == read(packed, **options).rows == [{"text": "café"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_that_were_joined_with_cat_lose_no_row(tmp_path, encoding):
    rows = [{"n": number} for number in range(3)]
    content = b"".join(f"{json.dumps(row)}\r\n".encode(encoding) for row in rows)
    assert read(write(tmp_path, {"a.jsonl": content})).rows == rows


def test_a_file_of_nothing_but_a_mark_has_one_empty_line(tmp_path):
    assert read(write(tmp_path, {"a.txt": MARK}), unit="line").rows == [{"text": ""}]


def test_charset_normalizer_identify_sig_or_bom_still_names_each_mark():
    for codec, name in {"utf-8": "utf_8", "utf-16-be": "utf_16", "utf-16-le": "utf_16", "utf-32-le": "utf_32"}.items():
        assert identify_sig_or_bom(f"{MARK}a".encode(codec)) == (name, MARK.encode(codec))
    assert identify_sig_or_bom(b"plain") == (None, b"")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zipfile_zipextfile_still_reads_seeks_checks_and_closes(method):
    content = bytes(range(256)) * 100
    archive = zipped({"first": b"x", "second": content}, method)
    info = zipfile.ZipFile(io.BytesIO(archive)).getinfo("second")
    member = Member(len(archive), info.header_offset, info.compress_size, method, info.CRC)
    container = io.BytesIO(archive)
    with open_member(container, member, len(content)) as file:
        assert file.read() == content
        file.seek(300)
        assert file.read(5) == content[300:305]
    assert container.closed

    member.crc ^= 1
    with open_member(io.BytesIO(archive), member, len(content)) as file, pytest.raises(zipfile.BadZipFile, match="CRC"):
        file.read()


def test_pyarrow_set_batch_size_still_resizes_batches_within_a_row_group():
    file = io.BytesIO()
    pq.write_table(pa.table({"n": range(21)}), file)
    parquet = pq.ParquetFile(file)
    lengths = []
    for batch in parquet.iter_batches(1, [0], use_threads=False):
        lengths.append(len(batch))
        parquet.reader.set_batch_size(4 * len(batch))
    assert lengths == [1, 4, 16]


def test_datasets_still_obeys_config_hf_update_download_counts():
    import datasets.load

    assert "config.HF_UPDATE_DOWNLOAD_COUNTS" in inspect.getsource(datasets.load.increase_load_count)


def test_datasets_still_answers_from_its_cache_with_a_builder_in_a_module_named_cache():
    from datasets.packaged_modules.cache.cache import Cache

    assert Cache.__module__.endswith(".cache")
