"""Read a trace: JSON Lines or CSV, gzipped or not."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kvserve.core.errors import UsageError
from kvserve.core.textfile import decode, name_of, read_bytes
from kvserve.core.units import MIB, format_size
from kvserve.tune.prefixes import BYTES_PER_TOKEN, Request, Tree
from kvserve.tune.rows import BadRow, Row, count, field_of, read_row
from kvserve.tune.traffic import Progress, Traffic, quiet

MOST_BYTES = 256 * MIB
MOST_LINES = 2_000_000

_CUT_IT = "keep a part of it, as `head -n 100000` does"
_BETWEEN_ROWS = re.compile(r"(?:[\s,\]\u200b\ufeff]|\[(?=\s*\{)|(?:#|//|```).*)*")
_NO_DATA = re.compile(r"$|#+(?: |$)|```")
"""A blank line, a comment or a code fence. A spreadsheet's #N/A is none of these."""
_LINES_ABOVE_HEADER = 50
_ROWS_BETWEEN_REPORTS = 2048


class _Reader:
    """Knows the line of the row that it gave last."""

    def __init__(self, text: str, block: int | None) -> None:
        self._text, self._block = text, block
        self.line = 1

    def rows(self) -> Iterator[Row]:
        start = self._next_row(0)
        return self._from_json(start) if self._text.startswith("{", start) else self._from_csv()

    def _next_row(self, at: int) -> int:
        gap = _BETWEEN_ROWS.match(self._text, at)
        return gap.end() if gap else at

    def _from_json(self, at: int) -> Iterator[Row]:
        """One object after another, which also reads an array of them, or objects over several lines."""
        parse, counted = json.JSONDecoder().raw_decode, 0
        while at < len(self._text):
            self.line += self._text.count("\n", counted, at)
            try:
                entry, end = parse(self._text, at)
                row = read_row(entry, self._block)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is too deep, or a number is too long").removesuffix(" at")
                raise BadRow(f"it is not valid JSON ({cause}); correct it, or delete the row") from None
            yield row
            counted, at = at, self._next_row(end)

    def _from_csv(self) -> Iterator[Row]:
        lines = self._text.split("\n")
        above, delimiter, header = _find_header(lines)
        columns = header.index("prompt_tokens"), header.index("output_tokens")
        table = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=delimiter != " ")
        try:
            for cells in table:
                self.line = above + 1 + table.line_num
                if _NO_DATA.match(" ".join(cells).strip()):
                    continue
                if any(map(str.strip, cells[len(header) :])):
                    raise BadRow(f"it has {len(cells)} cells under {len(header)} headings; correct it")
                prompt, output = (cells[at].strip() if at < len(cells) else None for at in columns)
                if field_of(prompt or "") != "prompt_tokens":  # files that were joined repeat the header
                    yield Row(count(prompt, "prompt length"), count(output, "output length"))
        except csv.Error as error:
            self.line += 1
            raise BadRow(f"it is not valid CSV ({error}); correct it") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for at, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        for delimiter in ",;\t|":
            header = [field_of(name) for name in line[:10_000].split(delimiter)]
            if {"prompt_tokens", "output_tokens"} <= set(header):
                return at, delimiter, header
    raise BadRow(
        "it starts neither a JSON object nor a CSV header that names the prompt's and the answer's tokens, "
        "as ContextTokens,GeneratedTokens does; see the formats in docs/tuning.md"
    )


def _text_of(source: str | Path) -> str:
    name, raw = name_of(source), read_bytes(source, MOST_BYTES, _CUT_IT)
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"{name} is a damaged gzip file ({error}); copy it again") from None
        if len(raw) > MOST_BYTES:
            raise UsageError(f"{name} unpacks to more than the limit of {format_size(MOST_BYTES)}; {_CUT_IT}")
    if raw.count(b"\n") > MOST_LINES:
        raise UsageError(f"{name} has more than the limit of {MOST_LINES:,} lines; {_CUT_IT}")
    return decode(raw, name)


def read_trace(source: str | Path, block_tokens: int | None = None, progress: Progress = quiet) -> Traffic:
    text, tree, kept, seen = _text_of(source), Tree(), [], Counter[str]()
    reader, lines = _Reader(text, block_tokens), text.count("\n") + 1
    try:
        for at, row in enumerate(reader.rows() if text.strip() else ()):
            if not at % _ROWS_BETWEEN_REPORTS:
                progress("reading the trace", reader.line / lines)
            if not row.prompt or (row.content and not row.content.length):
                seen["empty"] += 1
                continue
            kept.append((row.time, row.content and tree.add(row.content), row.prompt, row.output or 0))
            if (kept[0][1] is None) != (row.content is None):
                has = "no" if row.content is None else "its"
                raise BadRow(f"it has {has} hash_ids or prompt, unlike the first row; make the rows alike")
            seen["estimate"] += row.is_estimate
            seen["limit"] += row.is_limit
            seen["no output"] += row.output is None
    except BadRow as error:
        raise UsageError(f"{name_of(source)}, line {reader.line}: {error}") from None
    if not kept:
        raise UsageError(f"{name_of(source)} holds no request; is it the right file?")
    if all(time is not None for time, *_ in kept):
        kept.sort(key=lambda each: each[0] or 0)
    requests = [
        tree.request(tip, prompt, output) if tip else Request(prompt, output)
        for _, tip, prompt, output in kept
    ]
    return Traffic.of(requests, _notes(seen))


def _notes(seen: Counter[str]) -> list[str]:
    notes = {
        "empty": "Rows with an empty prompt are left out ({:,}).",
        "estimate": "The lengths of prompts with no usage.prompt_tokens ({:,}) are estimates, "
        f"at {BYTES_PER_TOKEN} bytes a token.",
        "limit": "Answers with no usage.completion_tokens ({:,}) count as their max_tokens.",
        "no output": "Answers of unknown length ({:,}) count as empty, so the totals are too low.",
    }
    return [note.format(seen[kind]) for kind, note in notes.items() if seen[kind]]
