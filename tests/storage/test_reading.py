import bz2
import gzip
import io
import lzma
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.storage.reading import TextBlocks, open_bytes

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def read(content, encoding=None, block_bytes=2**20):
    Path("t").write_bytes(content)
    with open_bytes("t") as file:
        blocks = list(TextBlocks(file, "t", encoding, block_bytes))
    assert all(block.endswith(b"\n") for block in blocks)
    return b"".join(blocks).decode()


@given(
    lines=st.lists(
        st.text(st.characters(exclude_characters="\0\r\n\ufeff", codec="utf-8"), min_size=1), min_size=1
    ),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    block_bytes=st.integers(1, 40),
)
def test_text_reads_back_wherever_its_blocks_end(lines, line_end, encoding, block_bytes):
    named = None if encoding.startswith("utf-8") else encoding
    text = read(line_end.join(lines).encode(encoding), named, block_bytes)
    assert text == "".join(line + "\n" for line in lines)


def test_western_text_is_right_or_refused_and_seldom_refused():
    words = "the und le für Straße Köln été garçon où señor año 20°C 5µm 3€ £4 §2 3×4 “so” it’s"
    were_read = []

    @settings(max_examples=100)
    @given(st.lists(st.sampled_from(words.split())).map(" ".join) | st.text("abc äöüßéñç°µ€£§×“”"))
    def check(text):
        try:
            assert read(f"café {text}".encode("cp1252")) == f"café {text}\n"
            was_read = True
        except InputError as error:
            assert "encoding=" in str(error)
            was_read = False
        if set(text.split()) <= set(words.split()):  # a jumble of signs may well be refused
            were_read.append(was_read)

    check()
    assert sum(were_read) >= 0.75 * len(were_read) > 0


def test_the_first_accent_may_come_late():
    text = "plain words\n" * 1000 + "un café, s'il vous plaît\n"
    assert read(text.encode("cp1252"), block_bytes=4096) == text


@pytest.mark.parametrize("block_bytes", [16, 2**20])
def test_damaged_utf8_is_refused_with_its_line(block_bytes):
    with pytest.raises(InputError, match="line 2:"):
        read("le café est prêt\n".encode() + b"un caf\xc3", block_bytes=block_bytes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("이름,나이\n김철수,3\n", "cp949"),
        ("姓名,年龄\n张三,3\n", "gbk"),
        ("名前,年齢\nたろう,3\n", "cp932"),
        ("имя,возраст\nИван,3\n", "cp1251"),
    ],
)
def test_other_scripts_are_not_taken_for_western_text(text, encoding):
    with pytest.raises(InputError, match=f"encoding=.*{encoding}"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_encoding_must_be_of_text(name):
    with pytest.raises(InputError, match="text encoding"):
        read(b"a", name)


@pytest.mark.parametrize("encoding", [None, "utf-8-sig"])
def test_joined_files_lose_each_byte_order_mark(encoding):
    assert read("we\n".encode("utf-8-sig") * 2, encoding) == "we\nwe\n"


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compressed_files_whatever_their_name(compress):
    text = "".join(f"line {number}\n" for number in range(2000))
    assert read(compress(text.encode())) == text
    with pytest.raises(InputError, match="cut off or damaged"):
        read(compress(text.encode())[:-200])


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_skippable_frames_are_skipped(codec):
    skippable = b"\x50\x2a\x4d\x18" + (4).to_bytes(4, "little") + b"size"
    content = b"".join(skippable + COMPRESSORS[codec](part) for part in (b"one\n", b"two\n"))
    assert read(content) == read(skippable + content) == "one\ntwo\n"


@pytest.mark.parametrize("block_bytes", [1, 3, 8])
def test_a_line_may_be_as_long_as_the_limit(block_bytes):
    def blocks(content):
        return b"".join(TextBlocks(io.BytesIO(content), "t", None, block_bytes, max_line_bytes=8))

    assert blocks(b"a\n12345678\nb") == b"a\n12345678\nb\n"
    with pytest.raises(InputError, match=r"line 2: .* limit of 8 bytes"):
        blocks(b"a\n123456789\nb")


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"a\n"))))
    with open_bytes("-") as file:
        assert file.read() == b"a\n"
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="closed"), open_bytes("-"):
        pass


def test_damaged_utf8_with_few_accents_is_not_taken_for_western_text():
    plain = b"plain English words go here\n" * 500
    with pytest.raises(InputError, match="line 502:"):
        read("one café\n".encode() + plain + b"a caf\xc3\n" + plain)
    western = "»Gruß« für die Tür\n"  # its ß« happens to be a character of UTF-8
    assert read(western.encode("cp1252") + plain) == western + plain.decode()
