"""The short texts of a request, the keys file and a compressed body. The first byte picks which."""

import contextlib
import gzip
import ipaddress
import logging
import re
import tempfile
import zlib
from pathlib import Path
from urllib.parse import urlsplit

from tensord.spec.errors import MalformedDataError, StorageError, TooLargeError
from tensord_service.api.codecs import media
from tensord_service.api.codecs.bodies import inflate_body
from tensord_service.api.codecs.indexes import read_index
from tensord_service.api.codecs.preconditions import read_condition
from tensord_service.auth import keys
from tensord_service.auth.origins import OriginCheck

_ORIGINS = OriginCheck(["127.0.0.1", "ours.test"], any_address=False)
_LIMIT = 1 << 16


def _accept(data):
    text = data.decode("latin-1")
    chosen = media.reply_format(text)
    assert not text.strip() or any(name in text.lower() for name in (chosen, chosen.split("/")[0] + "/*", "*/*"))


def _content_type(data):
    content_type, _, encoding = data.decode("latin-1").partition("\n")
    assert media.body_format(content_type) in media.BODY_FORMATS
    assert media.encoding(encoding) in ("", "gzip", "x-gzip", "deflate")


class _Echo:
    def __getitem__(self, key):
        return key if isinstance(key, tuple) else (key,)


def _index(data):
    """What we accept means the same to Python."""
    text = data.decode(errors="replace")
    ours = [
        slice(*entry["slice"]) if type(entry) is dict else ... if entry == "..." else entry
        for entry in read_index(text)
    ]
    inside = re.sub(r"\b0+(?=[0-9])", "", re.sub(r"[\s\[\]]", "", text)) or "()"
    assert tuple(ours) == eval(f"echo[{inside}]", {"__builtins__": {}, "echo": _Echo()})  # noqa: S307


def _condition(data):
    text = data.decode("latin-1")
    condition = read_condition({b"if-match": text, b"if-none-match": text})
    assert set(condition.match) <= set(condition.none_match)
    for tag in condition.none_match:
        assert tag == "*" or re.fullmatch('"[^"]*"', tag)
        assert tag.strip('"') in text


def _host(data):
    """What we accept names this machine, as a URL parser reads it."""
    host, has_origin, origin = data.decode("latin-1").partition("\n")
    _ORIGINS.require_trusted(host, origin if has_origin else None)
    try:
        name = urlsplit(f"http://{host}").hostname
    except ValueError:  # no browser sends it
        return
    assert not host or name in ("localhost", "ours.test") or ipaddress.ip_address(name).is_loopback
    assert not has_origin or origin.lower().partition("://")[2] == host.lower()


def _keys(data):
    logging.disable(logging.ERROR)
    try:
        with tempfile.NamedTemporaryFile() as file:
            (path := Path(file.name)).write_bytes(data)
            assert keys.Keyring(path).find(data.decode("latin-1")) is None
            with contextlib.suppress(StorageError):
                lines = [line.split() for line in keys.list_keys(path) and data.decode("utf-8-sig").splitlines()]
                assert all(list(key) in lines for key in keys.list_keys(path))
    finally:
        logging.disable(logging.NOTSET)


def _inflated(data, encoding, library):
    try:
        theirs = library.decompress(data)
    except (zlib.error, OSError, EOFError):
        theirs = None
    rooms = []
    try:
        ours = inflate_body(memoryview(data), encoding, _LIMIT, rooms.append)
    except TooLargeError:
        assert theirs is None or len(theirs) > _LIMIT or encoding == "deflate"
        raise
    assert len(ours) == sum(rooms) <= _LIMIT
    assert ours == theirs or (encoding == "deflate" and bytes(ours).startswith(theirs))  # zlib stops after one stream


def _gzip(data):
    _inflated(data, "gzip", gzip)


def _deflate(data):
    _inflated(data, "deflate", zlib)


def _compressed(data):
    """Random bytes never pass a checksum. These are valid members, some stored as they are."""
    parts = [part * min(len(part) ** 2, 400) for part in data[:200].split(b",")]
    try:
        ours = inflate_body(
            memoryview(b"".join(gzip.compress(part, len(part) % 3) for part in parts)), "gzip", _LIMIT, bool
        )
    except MalformedDataError as error:
        raise AssertionError("it is valid") from error
    assert ours == b"".join(parts)


_PARSERS = {
    _accept: [b"", b"text/*;q=0.5, application/x-npy; q=0.9, */*;q=0"],
    _content_type: [b"Text/CSV; charset=utf-8\ngzip", b"\nidentity"],
    _index: [b"-5:,3", b"[..., None, 1:None:+2,]", b""],
    _condition: [b'"a", W/"b,c", d', b"*"],
    _host: [b"localhost:8470\nhttp://localhost:8470", b"[::1]:80", b"127.0.0.2", b"OURS.test"],
    _keys: [b"# ours\n\n0123456789ab team-a " + b"c" * 64 + b" 2026-01-01T00:00:00+00:00\r\n"],
    _gzip: [gzip.compress(b"[1, 2]", mtime=0) * 2, gzip.compress(bytes(_LIMIT), mtime=0)],
    _deflate: [zlib.compress(b"[1, 2]"), zlib.compress(b"[1, 2]", 0)],
    _compressed: [b"one,,three"],
}
SEEDS = [bytes([number]) + seed for number, seeds in enumerate(_PARSERS.values()) for seed in seeds]
WORDS = [
    *media.BODY_FORMATS,
    "*/*",
    ";q=",
    "nan",
    "inf",
    "-1",
    "1e999",
    "1_0",
    "None",
    "...",
    "9" * 19,
    "W/",
    '""',
    "*",
]
WORDS += ["localhost", "127.0.0.1", "[::1]", "::ffff:", "%1", "@", "http://", "https://", "null", ".foreign.test"]
WORDS += [",", ":", " ", "\t", "\n", "\x85", "\xa0", "\ufeff", "\\", "#", "?", "/"]


def mutate(data, chance):
    """Put a word in the place of another, or between two."""
    pieces = re.split(rb"(\W)", data[1:])
    pieces[chance.randrange(len(pieces))] = chance.choice(WORDS).encode() * chance.choice([1] * 20 + [0, 2, 200])
    return data[:1] + b"".join(pieces)


def check(data):
    list(_PARSERS)[sum(data[:1]) % len(_PARSERS)](data[1:])
