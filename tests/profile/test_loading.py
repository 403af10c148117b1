import codecs
import re
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvserve import KvserveError, ProfileError, load_profile
from kvserve.core.findings import set_arguments
from kvserve.profile.json_schema import profile_json_schema
from kvserve.profile.loading import parse_assignments, shipped_profiles
from kvserve.profile.writing import profile_text
from tests.support import few_then_all

GIB = 2**30
CLEAN = "model: org/model\ncontext: 32k\nkv_cache:\n  precision: fp8\n  size: 8GiB\n"


@pytest.fixture
def load(tmp_path):
    def load(text, name="profile.yaml", **overrides):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_profile(path, overrides)

    return load


def value_of(options, key):
    for part in key.split("."):
        options = getattr(options, part)
    return options


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        ("context", ["32k", "32K", "32,768", "32768", "32_768", "32 768", "32 k"], 32768),
        ("context", ["MAX", "Max"], "max"),
        ("memory_fraction", ["0.92", "92%", "0,92", "92 %", ".92", "0,920"], 0.92),
        ("kv_cache.size", ["8G", "8GiB", "8 gib", "8Gi", "8192M"], 8 * GIB),
        ("kv_cache.size", ["8GB", "8 GB", "8gb"], 8 * 10**9),
        ("kv_cache.size", ["1.5G", "1,5 GiB"], 3 * GIB // 2),
        ("kv_cache.prefix_caching", ["off", "no", "False", "0"], False),
        ("flash_attention", ["on", "yes", "true", "TRUE"], "on"),
        ("flash_attention", ["off", "no", "false"], "off"),
        ("chunked_prefill", ["off", "false"], "off"),
        ("backend", ["llama.cpp", "LLAMACPP", "llama-server", "llama_cpp"], "llamacpp"),
        ("backend", ["llama-cpp-python", "llamacpp_python"], "llamacpp-python"),
        ("kv_cache.precision", ["FP8", "fp8_e4m3", "f8_e4m3", "fp8-e4m3"], "fp8_e4m3"),
        ("kv_cache.precision", ["8bit", "8-bit", "8 Bit"], "8bit"),
        ("kv_cache.skip_layers", ["0,35", "[0, 35]", "35 0"], (0, 35)),
        ("health.startup_timeout", ["90m", "1h30m", "5400", "1.5 h"], 5400),
        ("gpus", ["none", "[]", "CPU"], ()),
        ("gpus", ["0,1", "[0, 1]"], (0, 1)),
    ],
)
def test_values_as_people_type_them(key, spellings, expected):
    for spelling in spellings:
        profile = load_profile({"model": "org/model"}, parse_assignments([f"{key}={spelling}"]))
        assert value_of(profile.options(), key) == expected, spelling


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("kv_cache", "KV-Cache"),
        ("# caf\xe9\n" + CLEAN).encode("cp1252"),
        f"---\n{CLEAN}...\n",
        f"```yaml\n{CLEAN}```\n",
    ],
)
def test_files_as_people_save_them(load, saved):
    assert load(saved).options() == load(CLEAN).options()


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("model: a/b\ncontxt: 4k", 2, "did you mean context?"),
        ("model: a/b\n\nmax-model-len: 4k", 3, "did you mean context?"),
        ("model: a/b\nkv_cache:\n  kv_cache_dtype: fp8", 3, "did you mean kv_cache.precision?"),
        ("model: a/b\nport: 1", 2, "did you mean server.port?"),
        ("model: a/b\nkv_cache.k: q8_0", 2, "nest it"),
        ("model: a/b\ncontext: 1k\ncontext: 2k", 3, "already set on line 2"),
        ("model: a/b\nmax-requests: 1\nmax_requests: 2", 3, "set twice"),
        ("model: a/b\nkv_cache:\n\tk: q8_0", 3, "tab"),
        ("model: a/b\nmemory_fraction: 92", 2, "above 1"),
        ("model: a/b\ncontext: 32.768", 2, "ambiguous"),
        ("model: a/b\nkv_cache: {size: '1,024G'}", 2, "ambiguous"),
        ("model: a/b\nkv_cache: {size: 8}", 2, "no unit"),
        ("model: a/b\nkv_cache: {k: q8}", 2, "unknown cache type"),
        ("model: a/b\nargs: [--x]", 2, "backends.ENGINE.args"),
        ("model: a/b\nbackends:\n  vlm: {}", 3, "did you mean vllm?"),
        ("model: a/b\nbackends:\n  vllm:\n    context: -1", 4, "context: cannot read"),
        ("model: a/b\nversion: 2", 2, "upgrade kvserve"),
        ("model: a/b\nserver: {port: 70000}", 2, "from 1 to 65535"),
        ("model: a/b\nname: ../escape", 2, "letters, digits"),
        ("model: a/b\n---\nmodel: c/d", 3, "second document"),
        ("model:\n  hf: a/b\n  shape: {layers: 2}", 3, "attention_heads"),
        ("context: 4k", 1, "model: is missing"),
        ("just words", 1, "expected keys and values"),
        ("model: a/b\nx: " + "[" * 40 + "]" * 40, 2, "levels deep"),
        pytest.param("model: a/b\nx: " + "[" * 500_000, 2, "", id="bottomless"),
        ("model: a/b\nx: &x [*x]", 2, "counting what aliases repeat"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_cure(load, text, line, words):
    with pytest.raises(ProfileError, match=rf"profile\.yaml:{line}: .*{re.escape(words)}"):
        load(text)


def test_limits_refuse_at_once(load):
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 15))
    with pytest.raises(ProfileError, match="aliases"):
        load(laughs)
    with pytest.raises(ProfileError, match="larger than the limit of 1 MiB"):
        load(CLEAN + "#" * 2**20)


def test_order_is_extends_then_file_then_backend_then_set(load):
    base = "name: base\nmodel: a/b\ncontext: 1k\nconcurrency: 3\nkv_cache: {k: q8_0, v: q4_0, offload: 1G}\n"
    load(base + "backends: {vllm: {context: 3k, args: [--a]}}", "base/base.yaml")
    text = "extends: base/base.yaml\ncontext: 2k\nkv_cache: {precision: fp8}\nbackends: {vllm: {args: [--b]}}"
    profile = load(text)
    assert [profile.options(name).context for name in (None, "sglang", "vllm")] == [2048, 2048, 3072]
    options = profile.options("vllm")
    assert (options.concurrency, options.args, options.kv_cache.offload) == (3, ("--b",), GIB)
    assert options.wanted_types == ("fp8_e4m3", "fp8_e4m3")
    assert profile.name == "profile"
    assert load(text, context="4k").options("vllm").context == 4096
    assert load(text, concurrency=None).options().concurrency == 1


def test_extends_cycle(load):
    with pytest.raises(ProfileError, match=r"b\.yaml -> b\.yaml"):
        load("extends: b.yaml\nmodel: a/b", "b.yaml")


def test_paths_start_from_the_file_that_holds_them(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    load("model: my models/a.gguf\nbackends: {llamacpp: {command: [bin/server]}}", "base/base.yaml")
    options = load("extends: base/base.yaml\nmodel: {hf: ~/b}").options("llamacpp")
    assert (options.model.gguf, options.model.hf) == (f"{tmp_path}/base/my models/a.gguf", "/home/me/b")
    assert options.command == (f"{tmp_path}/base/bin/server",)


def test_one_string_names_a_model_and_replaces_the_inherited_one():
    both = load_profile({"model": {"hf": "a/b", "gguf": "a/b-GGUF:Q4_0"}})
    for text, hf, gguf in [("c/d", "c/d", None), ("c/d:Q8_0", None, "c/d:Q8_0"), ("hf.co/c/d", "c/d", None)]:
        model = both.with_changes({"model": text}).options().model
        assert (model.hf, model.gguf) == (hf, gguf)


def test_args_stay_as_typed(load):
    profile = load("model: a/b\nbackends: {vllm: {args: [--x, 1.10, on, 010], env: {My_x: 1}}}")
    assert profile.options("vllm").args == ("--x", "1.10", "on", "010")
    assert profile.options("vllm").env == {"My_x": "1"}


def test_a_fix_reads_back_from_the_command_line():
    changes = {"context": 4096, "gpus": None, "backends.vllm.args": ["--a", '{"b": "c d"}', "1.10"]}
    typed = parse_assignments(shlex.split(set_arguments(changes))[1::2])
    profile = load_profile({"model": "a/b", "gpus": [1]})
    assert profile.with_changes(typed).options("vllm") == profile.with_changes(changes).options("vllm")


@pytest.mark.slow
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"))))
def test_written_text_reads_back(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    tree = {"model": "a/b", "backends": {"vllm": {"args": words}}}
    path.write_text(profile_text(tree, {"model": "".join(words)}, words), encoding="utf-8")
    assert load_profile(path).options("vllm").args == tuple(words)


PIECES = [
    *"\n\n\t :,-[]{}&*!|>'\"#?%@~.\0",
    "<<",
    "  ",
    "null",
    "1e999",
    "9" * 400,
    "\xb2",
    "!!binary",
    "a/b",
]
KEYS = [key for part in profile_json_schema()["$defs"].values() for key in part["properties"]]


@pytest.mark.parametrize("examples", few_then_all(60, 1500))
def test_a_mangled_profile_loads_or_gets_an_error(tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(st.sampled_from(sorted(shipped_profiles())), st.data())
    def mangle(name, data):
        text = re.sub(r"#.*", "", shipped_profiles()[name].read_text())
        for _ in range(data.draw(st.integers(1, 3))):
            at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 12))
            piece = data.draw(st.sampled_from([*PIECES, *KEYS, "backends", "extends"]))
            text = text[:at] + piece + text[at + cut :]
        path = tmp_path_factory.getbasetemp() / "mangled.yaml"
        path.write_text(text)
        try:
            outcome = load_profile(path).name
        except KvserveError as error:
            outcome = str(error)
        assert "mangled" in outcome or "name" in text

    mangle()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", shipped_profiles())
def test_shipped_profiles_match_the_json_schema(name):
    import jsonschema

    content, schema = yaml.safe_load(shipped_profiles()[name].read_text()), profile_json_schema()
    jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content | {"contxt": 1}, schema)


@pytest.mark.parametrize(("key", "sglang_args"), [("backends", ()), ("backends.vllm", ("-b",))])
def test_null_unsets_whole_engine_sections(load, key, sglang_args):
    profile = load(CLEAN + "backends: {vllm: {args: [-a], context: 1k}, sglang: {args: [-b]}}")
    changed = profile.with_changes({key: None, "backends.vllm.concurrency": 2})
    vllm = changed.options("vllm")
    assert (vllm.args, vllm.context, vllm.concurrency) == ((), 32768, 2)
    assert changed.options("sglang").args == sglang_args


@pytest.mark.parametrize("model", ["Qwen/Qwen3-8B", "org/name:Q4_K_M", "weights.gguf", "folder"])
def test_a_model_in_place_of_a_profile_is_led_to_init(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.gguf").write_bytes(b"GGUF\0")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/config.json").touch()
    with pytest.raises(ProfileError, match=f"kvserve init {model} "):
        load_profile(model)
