import gzip
import io
import os
import sys

import pytest

from simflow.errors import InputError
from simflow.files import atomic_write, check_outputs, read_text

TEXT = "café 1\nline 2\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.txt"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends(path, encoding, newline):
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, 1) == TEXT


def test_invisible_characters_and_colours_are_dropped(path):
    path.write_bytes("\x1b[1;32mcafé\x1b[0m\u00a01\nli\u200bne 2\n\x1a\0\0".encode())
    assert read_text(path, 1) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("byte", [b"\xe6", b"\x81"])
def test_a_stray_byte_does_not_spoil_a_log(path, encoding, byte):
    path.write_bytes("line 1\n".encode(encoding) + byte + b"\nline 3\n")
    assert read_text(path, 1).split("\n")[::2] == ["line 1", "line 3"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["", "8", "4,5,67108864\n" * 9, "# 节点\n", "a \U0001f680\n"])
def test_text_that_is_like_no_language(path, encoding, text):
    path.write_bytes(text.encode(encoding))
    assert read_text(path, 1) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_character_counts(path, encoding):
    text = "0,1,8\n" * 2_000_000 + "1\u2019024 \u00b5s\n"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, 16)[-20:] == text[-20:]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_cut_inside_a_character(path, encoding):
    path.write_bytes(TEXT.encode(encoding)[:-1])
    assert read_text(path, 1).rstrip() == TEXT.rstrip()


def test_a_hole_in_a_text_is_named_with_its_line(path):
    path.write_bytes(f"{TEXT * 2}\0\0{TEXT}".encode())
    with pytest.raises(InputError, match="line 5: this line holds a NUL byte"):
        read_text(path, 1)


def test_a_dash_is_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert read_text("-", 1) == TEXT


def test_unreadable_inputs(path):
    for bad in (path, path.parent, path.with_name("x" * 999), "a\0b"):
        with pytest.raises(InputError, match="Check the path"):
            read_text(bad, 1)
    path.write_bytes(gzip.compress(TEXT.encode()))
    with pytest.raises(InputError, match="not a text file"):
        read_text(path, 1)
    path.write_bytes(b"x" * ((1 << 20) + 1))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_text(path, 1)


def test_outputs_are_checked(path):
    path.touch()
    link, new = path.with_name("link"), path.with_name("new")
    link.symlink_to(path)
    check_outputs([new, None], [path, None])
    for outputs, words in [
        ([link], "also an input"),
        ([new, new], "also another output"),
        ([path.parent], "is a folder"),
        ([new / "file"], "folder does not exist"),
    ]:
        with pytest.raises(InputError, match=words):
            check_outputs(outputs, [path])


def test_a_write_keeps_links_and_permissions(path):
    path.touch(0o600)
    path.with_name("link").symlink_to(path)
    with atomic_write(path.with_name("link")) as file:
        file.write(TEXT)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (TEXT.encode(), 0o600)


def test_a_failed_write_leaves_the_old_file(path):
    path.write_text("old")
    with pytest.raises(TypeError), atomic_write(path) as file:
        file.writelines(["new", None])
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_writes_to_similar_long_names_stay_apart(tmp_path):
    first, second = (tmp_path / ("é" * 120 + end) for end in "ab")
    with atomic_write(first) as one, atomic_write(second) as two:
        one.write("1")
        two.write("2")
    assert (first.read_text(), second.read_text()) == ("1", "2")


def test_unwritable_outputs(path, monkeypatch):
    for bad in (path / "file", path.parent):
        with pytest.raises(InputError, match="cannot write"), atomic_write(bad):
            pass
    path.touch()
    # File modes do not bind root, as whom containers run tests.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="read-only"), atomic_write(path):
        pass
