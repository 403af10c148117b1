import gzip
import json

import pytest

from kvserve.core.errors import UsageError
from kvserve.tune import reading
from kvserve.tune.curve import best_hit_rate
from kvserve.tune.reading import read_trace

MOONCAKE = """\
{"timestamp": 0, "input_length": 1024, "output_length": 10, "hash_ids": [0, 1]}
{"timestamp": 5, "input_length": 1200, "output_length": 20, "hash_ids": [0, 1, 2]}
{"timestamp": 9, "input_length": 600, "output_length": 30, "hash_ids": [0, 3]}
"""
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,1024,10\nx,1200,20\ny,600,30\n"
BURSTGPT = """\
Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,1024,10,1034,Conversation log
6,ChatGPT,0,0,0,Conversation log
7,GPT-4,1200,20,1220,API log
8,GPT-4,600,30,630,API log
"""
LENGTHS = [(1024, 10), (1200, 20), (600, 30)]
SAVED_AS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "comment": lambda text: f"# exported on Monday\n{text.rstrip()}".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", **options)

    return read


def lengths(traffic):
    return [(request.prompt, request.output) for request in traffic.requests]


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("text", [MOONCAKE, AZURE, BURSTGPT], ids=["mooncake", "azure", "burstgpt"])
def test_each_format_as_people_save_it(read, text, saved):
    traffic = read(SAVED_AS[saved](text))
    assert lengths(traffic) == LENGTHS
    assert traffic.lengths["prompt"] == {"p50": 1024, "p95": 1200, "p99": 1200, "max": 1200}
    assert traffic.has_prefixes == (text is MOONCAKE)


@pytest.mark.parametrize(
    "text",
    [
        'Usage in May\n\ncontext tokens;"Generated Tokens"\n1.024;10,0\n1 200;20\n;\n600;30\n',
        'ContextTokens,GeneratedTokens\n"1,024",10.0\nContextTokens,GeneratedTokens\n1200, 20\n600,30,\n',
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2),
        AZURE.replace("x,", "#N/A,") + "```",
        "".join(reversed(MOONCAKE.splitlines(keepends=True))),
    ],
    ids=["spreadsheet", "joined files", "an array", "an error cell", "out of order"],
)
def test_other_spellings(read, text):
    assert lengths(read(text)) == LENGTHS


def test_hashes_give_the_shared_tokens(read):
    assert best_hit_rate(read(MOONCAKE).requests) == pytest.approx((1024 + 512) / 2824)


def test_bailians_blocks_count_only_after_the_same_prefix(read):
    rows = [
        {"chat_id": at, "timestamp": at / 10, "input_length": 48, "output_length": 1, "hash_ids": hashes}
        for at, hashes in enumerate([[1, 2, 3], [1, 9, 3], [8, 2, 3]])
    ]
    assert best_hit_rate(read(rows).requests) == pytest.approx(16 / 144)


def test_openai_requests_take_their_lengths_from_the_usage(read):
    first = [{"role": "system", "content": "Be brief. " * 40}, {"role": "user", "content": "Why?"}]
    second = [*first, {"content": [{"type": "text", "text": "Because."}], "role": "assistant"}]
    traffic = read(
        [
            {"messages": first, "usage": {"prompt_tokens": 150, "completion_tokens": 3}},
            {"request": {"body": {"messages": second}}, "response": {"usage": {"prompt_tokens": 170}}},
            {"body": {"prompt": "x" * 400, "max_tokens": 7}},
            {"prompt": [5, 6, 7], "max_completion_tokens": 9},
        ]
    )
    assert lengths(traffic) == [(150, 3), (170, 0), (100, 7), (3, 9)]
    assert traffic.requests[1].shares_with(traffic.requests[0]) == 150
    assert len(traffic.notes) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MOONCAKE + '{"input_length": 5, "hash_i', "line 4: it is not valid JSON"),
        (MOONCAKE.replace("1200", "-5"), "line 2: the prompt length -5 is no whole number"),
        (MOONCAKE.replace("1200", "1e99"), "line 2: the prompt length is no whole number"),
        (MOONCAKE.replace("30", "true"), "line 3: the output length is no whole number"),
        (MOONCAKE.replace("[0, 3]", "[0, [3]]"), "line 3: hash_ids is no list"),
        (MOONCAKE.replace("600", "30"), "line 3: 30 tokens in blocks of 512 need 1 hash_ids, and it has 2"),
        (MOONCAKE.replace(', "hash_ids": [0, 3]', ""), "line 3: it has no hash_ids or prompt, unlike"),
        (MOONCAKE + "\n17\n", "line 5: it is no JSON object"),
        ('{"prompt": "a"}\n{"prompt": ["my secret", "b"]}', "line 2: its prompt is no text"),
        ('{"prompt": "my secret" "b"}', "line 1: it is not valid JSON"),
        ('{"model": "my secret"}', "line 1: it has no input_length, messages or prompt"),
        (AZURE.replace("1200", "my secret"), "line 3: the prompt length is no whole number"),
        (AZURE.replace("1200", "1,200"), "line 3: it has 4 cells under 3 headings"),
        (AZURE.replace(",30", ""), "line 4: the output length is missing"),
        (AZURE.replace("600", "6.5"), "line 4: the prompt length '6.5' is no whole number"),
        ("my secret\n", "line 1: it starts neither a JSON object nor a CSV header"),
        ("", "holds no request"),
        (gzip.compress(MOONCAKE.encode())[:-12], "is a damaged gzip file"),
    ],
)
def test_a_broken_row_gets_its_line_and_cause_but_is_not_quoted(read, text, message):
    with pytest.raises(UsageError) as refusal:
        read(text)
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_another_block_size_is_named_and_taken(read):
    rows = [{"input_length": 250, "output_length": 1, "hash_ids": [1, 2, 3, last]} for last in (4, 5)]
    with pytest.raises(UsageError, match="--block-tokens 64"):
        read(rows)
    assert best_hit_rate(read(rows, block_tokens=64).requests) == pytest.approx(192 / 500)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{" * 2000, "is larger than the limit"),
        (gzip.compress(b"{" * 2000), "unpacks to more than the limit"),
        (b"{\n" * 11, "more than the limit of 10 lines"),
    ],
    ids=["bytes", "unpacked", "lines"],
)
def test_a_trace_past_the_limits_is_refused_before_any_row_is_read(read, monkeypatch, content, message):
    monkeypatch.setattr(reading, "MOST_BYTES", 1000)
    monkeypatch.setattr(reading, "MOST_LINES", 10)
    with pytest.raises(UsageError, match=message):
        read(content)
