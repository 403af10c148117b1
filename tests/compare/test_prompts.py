import pytest

from kvserve.compare.prompts import MAX_PROMPTS, read_prompts
from kvserve.compare.recall import holds
from kvserve.core.errors import UsageError

LINES = '{"prompt": "Café: 6 x 7?", "expected": "42"}\n{"prompt": "Say hi"}\n'


def read(tmp_path, content, name="prompts.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(question.messages[-1]["content"], question.expected) for question in read_prompts(str(path))]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n{", "\n\ufeff{"),
        LINES.replace('": ', '":\xa0'),
        LINES.replace('"42"', "42"),
        LINES.replace('"42"', '["42"]'),
        LINES.replace('"prompt"', '"Prompt"').replace("expected", "answer"),
        LINES.replace("{", '{\n  "id": 1,\n  '),
        LINES.replace('hi"', 'hi", "expected": null'),
        f"# my prompts\n{LINES}",
        f"```json\n{LINES}```\n",
        LINES.replace("}", ",}"),
        f"[{LINES.replace('}', '},', 1)}]",
        LINES.replace('"prompt": "Say hi"', '"messages": [{"role": "User", "content": "Say hi"}]'),
    ],
)
@pytest.mark.parametrize("name", ["my prompts.jsonl", "prompts.txt"])
def test_json_lines_as_people_save_them(tmp_path, content, name):
    assert read(tmp_path, content, name) == [("Café: 6 x 7?", ("42",)), ("Say hi", ())]


def test_text_has_a_prompt_on_each_line(tmp_path):
    content = "One\xa0thing \r\n\r\n{x} is a set\r\n".encode("utf-16")
    assert read(tmp_path, content, "p.txt") == [("One thing", ()), ("{x} is a set", ())]


def test_dashes_divide_prompts_of_several_lines(tmp_path):
    content = "Review:\n\n    return x\n---\nSecond\n--- \n"
    assert read(tmp_path, content, "p.txt") == [("Review:\n\n    return x", ()), ("Second", ())]


def test_an_expected_number_keeps_its_spelling(tmp_path):
    assert read(tmp_path, '{"prompt": "Price?", "expected": 2.50}') == [("Price?", ("2.50",))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a', "not JSON"),
        ("{'prompt': 'a'}", "not JSON"),
        ('{"promt": "a"}', "did you mean prompt"),
        ('{"prompt": "a", "expcted": "b"}', "did you mean expected"),
        ('{"prompt": "a", "Prompt": "b"}', "set twice"),
        ('{"prompt": " "}', "prompt must be text"),
        ('{"prompt": "a", "expected": {"b": 1}}', "expected must be text"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"text": "a"}', "either prompt or messages"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "unknown role"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "last message"),
        ("true", "expected an object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_line(tmp_path, line, cause):
    with pytest.raises(UsageError, match=rf"prompts.jsonl:4: .*{cause}"):
        read(tmp_path, f"{LINES}\n{line}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n \n", "holds no prompt"),
        (b"GGUF\3\0\0\0", "not a text file"),
        ("a\n" * (MAX_PROMPTS + 1), "limit of 1000"),
    ],
    ids=["empty", "binary", "many"],
)
def test_a_file_that_holds_no_usable_prompts(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content, "p.txt")


@pytest.mark.parametrize(
    ("text", "expected", "found"),
    [
        ("It is\nNew  YORK.", ["new york"], True),
        ("It is 42.", ["42"], True),
        ("It is 1420.", ["42"], False),
        ("a (b)", ["a", "(b)"], True),
        ("a", ["a", "b"], False),
    ],
)
def test_expected_strings(text, expected, found):
    assert holds(text, expected) is found
