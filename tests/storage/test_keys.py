import base64
import codecs
import stat

import pytest
from click.testing import CliRunner

from shardline.commands.convert import keygen
from shardline_core.errors import SetupError
from shardline_core.storage.keys import read_key
from stores import http_server

SECRET = bytes(range(224, 255)) + b"\n"
HEX = SECRET.hex().encode()


def test_keygen_writes_a_private_file_and_never_overwrites(tmp_path):
    made = CliRunner().invoke(keygen, [str(path := tmp_path / "key")])
    key = read_key(str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert key.secret.hex() not in made.output + repr(key)
    assert "never overwritten" in str(CliRunner().invoke(keygen, [str(path)]).exception)
    assert read_key(str(path)) == key
    path.write_text(CliRunner().invoke(keygen).output)
    assert read_key(str(path)) != key


@pytest.mark.parametrize(
    "content",
    [
        HEX,
        HEX.upper() + b"\n",
        codecs.BOM_UTF8 + HEX + b" \r\n\r\n",
        (HEX.decode() + "\r\n").encode("utf-16"),
        base64.b64encode(SECRET) + b"\n",
        base64.urlsafe_b64encode(SECRET),
        SECRET,
        SECRET + b"\r\n",
    ],
)
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert read_key(str(tmp_path / "key")).secret == SECRET


@pytest.mark.parametrize("content", [b"", b"a passphrase", HEX[:-1], HEX + HEX, b"g" + HEX[1:], bytes(5000)])
def test_what_is_no_key_is_refused_without_being_quoted(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(SetupError, match=r"key (holds no key|is larger)") as raised:
        read_key(str(tmp_path / "key"))
    assert HEX[1:20].decode() not in str(raised.value)


def test_a_key_in_place_of_its_file_is_not_quoted_and_no_name_is_not_no_key():
    for text, message in [(HEX, "in place of"), (base64.b64encode(SECRET), "in place of"), (b"", "name is empty")]:
        with pytest.raises(SetupError, match=message) as raised:
            read_key(text.decode())
        assert not text or text.decode() not in str(raised.value)


def test_keygen_takes_the_paths_that_a_key_is_read_from_but_no_uri(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    CliRunner().invoke(keygen, ["~/key"])
    assert read_key("~/key") == read_key(str(tmp_path / "key"))
    assert "only to a local file" in CliRunner().invoke(keygen, ["http://127.0.0.1/key"]).output


def test_a_key_file_may_be_a_uri(tmp_path, s3):
    (tmp_path / "key").write_bytes(HEX)
    with http_server(tmp_path) as web:
        for folder in (web.url, s3.upload(tmp_path, "keys"), tmp_path.as_uri()):
            assert read_key(f"{folder}/key").secret == SECRET
            with pytest.raises(SetupError, match=r"The key file .*/other is missing"):
                read_key(f"{folder}/other")
