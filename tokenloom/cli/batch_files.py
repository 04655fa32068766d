"""The two JSON Lines files of `tokenloom generate --input`: the requests and their results."""

import codecs
import fcntl
import hashlib
import io
import itertools
import json
import os
import pickle
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenloom.cli.provenance import Provenance
from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.results import State
from tokenloom.rayapp.http.serialization import as_list

MAX_LINE_CHARACTERS = 32 << 20

# Invalid bytes must fail only their own line, so they decode to a lone surrogate, which valid bytes
# never do. No built-in handler fits: "replace" gives a character that a prompt may really contain,
# and "surrogateescape" raises on broken UTF-16.
_UNDECODABLE = "\udcff"
codecs.register_error(__name__, lambda error: (_UNDECODABLE, error.end))
_ROW_START = b'{"line": '
# Maps a model part and its digest to the first line whose row has them, and that row's model name.
_Origins = dict[tuple[str, str | None], tuple[int, str | None]]


@dataclass(frozen=True)
class Line:
    """One line of the request file."""

    number: int  # Counted from 1, including blank lines.
    text: str  # Truncated if the line is over the limit.

    def fields(self) -> dict[str, Any]:
        """Parse the line as a JSON object of request fields, or raise a `RequestError`."""
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise self._error(f"has over {MAX_LINE_CHARACTERS} characters", "body_too_large")
        if (column := self.text.find(_UNDECODABLE) + 1) > 0:
            raise self._error(f"has invalid bytes at column {column}; save the file as UTF-8")
        if self.text.startswith("["):
            raise self._error("starts an array, not an object; jq -c '.[]' gives one item a line")
        try:
            fields = json.loads(self.text)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise self._error(f"is not JSON: {cause}; write one whole object a line") from None
        except (ValueError, RecursionError):
            raise self._error("is nested too deeply, or has too long a number") from None
        if not isinstance(fields, dict):
            raise self._error(f'must be an object like {{"prompt": "Hi"}}, not {quoted(fields)}')
        return fields

    def _error(self, problem: str, code: str = "invalid_json") -> RequestError:
        return RequestError(code, None, f"line {self.number} {problem}")


class Row(NamedTuple):
    """What the results file gets for one line."""

    entries: dict[str, Any]
    state: State
    ran: Mapping[str, Any]  # The request's fields. A refused one used no template or adapter.


class RequestFile:
    """Reads requests line by line from a file, a pipe or, given "-", standard input.

    Opening it reads nothing.
    """

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            source = os.dup(sys.stdin.fileno()) if path == "-" else os.path.expanduser(path)
            self._bytes = io.BufferedReader(io.FileIO(source))
        except OSError as error:
            raise self._unreadable(error) from None
        self.stat = os.fstat(self._bytes.fileno())

    def lines(self) -> Iterator[Line]:
        """Yield the lines that are not blank."""
        for number in itertools.count(1):
            text = rest = self._read()
            if not text:
                return
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                rest = self._read()
            if len(text := text.removesuffix("\n")) <= MAX_LINE_CHARACTERS:
                text = text.lstrip("\ufeff").rstrip()  # Files joined by `cat` keep their BOMs.
            if text:
                yield Line(number, text)

    def count(self) -> int | None:
        """Count the lines that `lines` will yield. Return None for a pipe, which cannot rewind."""
        if not self._bytes.seekable():
            return None
        start = self._text.tell()
        count = sum(1 for _ in self.lines())
        self._text.seek(start)
        return count

    def close(self) -> None:
        self._bytes.close()

    @cached_property
    def _text(self) -> io.TextIOWrapper:
        """The input as text: UTF-8 or UTF-16, told apart by the same rule as in `json.loads`."""
        return io.TextIOWrapper(self._bytes, json.detect_encoding(self._bytes.peek(4)), __name__)

    def _read(self) -> str:
        try:
            return self._text.readline(MAX_LINE_CHARACTERS + 1)
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> ConfigError:
        return ConfigError(f"cannot read {self.name}: {error.strerror}")


class ResultFile:
    """Appends one row for each request to a file, a pipe or, given "-", standard output.

    A row is final: no input line ever gets a second one, even when a run is resumed.
    """

    def __init__(
        self,
        path: str,
        requests: RequestFile,
        defaults: Mapping[str, Any],
        resume: bool,
        provenance: Provenance,
    ) -> None:
        self.name = "standard output" if path == "-" else path
        self.states = Counter[State]()  # Counts all rows, including those of earlier runs.
        self.kept = 0  # The number of rows from earlier runs.
        self._path, self._requests = os.path.expanduser(path), requests
        self._provenance = provenance
        self._lacks_newline = False  # Whether the last kept row has no newline.
        self._flags = json.dumps(defaults, sort_keys=True)
        try:
            self._file = io.FileIO(os.dup(sys.stdout.fileno()) if path == "-" else self._path, "a")
        except OSError as error:
            raise self._failed("write", error) from None
        self.is_terminal = self._file.isatty()
        try:
            self._check_and_lock(resume)
        except ConfigError:
            self.close()
            raise

    def write(self, line: Line, row: Row) -> None:
        """Append the row for `line`. It is not buffered, so a kill loses at most this row."""
        entries = {"line": line.number, **row.entries, "input_hash": self._hash(line)}
        entries["made_by"] = self._provenance.for_request(row.ran)
        data = json.dumps(entries, default=as_list).encode() + b"\n"
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise self._failed("write", error) from None
        self.states[row.state] += 1

    def remaining_lines(self) -> Iterator[Line]:
        """Yield the input lines that have no row yet, after checking every existing row."""
        lines, held = self._requests.lines(), 0
        try:
            hashes, origins, whole_bytes = self._read_rows()
            with tempfile.TemporaryFile() as gaps:  # A pipe cannot be read a second time.
                while hashes:
                    if (line := next(lines, None)) is None:
                        raise self._mismatch(min(hashes), "is blank or missing")
                    if line.number not in hashes:
                        pickle.dump(line, gaps)
                        held += 1
                    elif hashes.pop(line.number) != self._hash(line):
                        raise self._mismatch(line.number, "or the sampling flags have changed")
                self._check_origins(origins)
                self._file.truncate(whole_bytes)
                self._file.write(b"\n" * self._lacks_newline)
                gaps.seek(0)
                yield from itertools.chain((pickle.load(gaps) for _ in range(held)), lines)
        except OSError as error:
            raise self._failed("resume", error) from None

    def close(self) -> None:
        self._file.close()

    def _check_and_lock(self, resume: bool) -> None:
        """Lock the output. Refuse it if it is the input, is in use, or has rows but no `resume`."""
        found = os.fstat(self._file.fileno())
        if stat.S_ISREG(found.st_mode) and os.path.samestat(found, self._requests.stat):
            raise ConfigError(f"--input and --output are the same file: {self.name}")
        self.resumable = stat.S_ISREG(found.st_mode) and self._path != "-"
        if not self.resumable:
            if resume:
                raise ConfigError(f"--resume needs --output to name a file, not {self.name}")
            return
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another run is writing {self.name}") from None
        if found.st_size and not resume:
            raise ConfigError(
                f"{self.name} is not empty; add --resume to go on with it, or name another --output"
            )

    def _read_rows(self) -> tuple[dict[int, str], _Origins, int]:
        """Return each row's input hash by line number, the rows' origins, and their total bytes."""
        hashes, whole_bytes = {}, 0
        origins: _Origins = {}
        # Latin-1 keeps every byte, and text mode finds the lines however an editor ended them.
        with open(self._path, encoding="latin-1", newline="") as file:
            for number, text in enumerate(file, 1):
                if _is_half_written(data := text.encode("latin-1")):
                    break
                whole_bytes += len(data)
                self._lacks_newline = not data.endswith((b"\n", b"\r"))
                if not data.removeprefix(codecs.BOM_UTF8).strip():
                    continue
                try:
                    row = json.loads(data.decode("utf-8-sig"))
                    hashes[int(row["line"])] = row["input_hash"]
                    made_by = dict(row.get("made_by", {}))  # Rows of version 1 lack it.
                    model = made_by.pop("model", None)
                    for part, digest in made_by.items():
                        origins.setdefault((str(part), digest), (int(row["line"]), model))
                    self.states[_state_of(row)] += 1
                except (ValueError, KeyError, TypeError, RecursionError):
                    raise ConfigError(
                        f"cannot resume {self.name}: its line {number} is not a row that this "
                        "command wrote; remove that line, or name another --output"
                    ) from None
        self.kept = self.states.total()
        return hashes, origins, whole_bytes

    def _check_origins(self, origins: _Origins) -> None:
        """Refuse to resume if an existing row came from another model, template or adapter."""
        for (part, digest), (number, model) in origins.items():
            if digest != self._provenance.digest(part):
                raise ConfigError(
                    f"cannot resume {self.name}: its row for line {number} was made by "
                    f"{model!r:.300}, and this run differs from that one in its {part!r:.300}; "
                    "give the same model and settings, or name another --output"
                )

    def _hash(self, line: Line) -> str:
        """Return a row's `input_hash`, which covers the line and the sampling flags."""
        data = (self._flags + line.text).encode(errors="surrogatepass")
        return hashlib.blake2b(data, digest_size=8).hexdigest()

    def _mismatch(self, number: int, problem: str) -> ConfigError:
        return ConfigError(
            f"cannot resume {self.name}: it has a row for line {number} of {self._requests.name}, "
            f"but that line {problem}; give the same input and flags, or name another --output"
        )

    def _failed(self, verb: str, error: OSError) -> ConfigError:
        return ConfigError(f"cannot {verb} {self.name}: {error.strerror}")


def _state_of(row: dict[str, Any]) -> State:
    if "custom_id" in row:  # OpenAI's format has no state.
        return State.STOPPED if row["error"] else State.FINISHED
    return State(row["state"])


def _is_half_written(line: bytes) -> bool:
    """Return whether a kill cut this row short, as opposed to an editor dropping its newline."""
    if line.endswith((b"\n", b"\r")) or not _ROW_START.startswith(line[: len(_ROW_START)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
