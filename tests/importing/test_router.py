"""llama-server as a router, with a preset for each model."""

from tests.importing.support import imported, messages, options_of

PRESETS = """version = 1 ; reserved
[*]
ctx-size = 8192;for all
ot = a=CPU
swa-full = true
port = 1
dedup-cache-models = 1

[small one]
c = 512
override-tensor = b=CPU
swa-full = false

[DEFAULT]
m = "/models/big.gguf"
"""
SWAP = """models:
  router:
    cmd: docker run --net host -v /srv:/models x/llama.cpp --models-preset /models/p.ini
      --models-dir /models --models-max 1 --no-models-autoload --port ${PORT}
"""


def test_a_router_behind_llama_swap(tmp_path):
    (tmp_path / "p.ini").write_text(PRESETS)
    small, big = (options_of(SWAP, name, folder=tmp_path) for name in ("small one", "DEFAULT"))
    assert (small.model.gguf, small.context, small.kv_cache.full_window) == (
        "/srv/small one.gguf",
        512,
        False,
    )
    assert small.args == ("--override-tensor", "b=CPU")
    assert (big.model.gguf, big.context, big.kv_cache.full_window) == ("/srv/big.gguf", 8192, True)
    assert big.args == ("-ot", "a=CPU")
    assert not messages(imported(SWAP, "DEFAULT", folder=tmp_path), "warning")


def test_presets_alone_leave_the_folder_of_models_open():
    result = imported(PRESETS, "small one")
    assert "$MODELS_DIR has no value" in messages(result, "warning")
    assert result.tree["server"]["port"] == 8080


def test_shared_settings_count_without_any_model():
    assert options_of("[*]\nc = 512\nctk = q8_0\nctv = q8_0").kv_cache.precision == "q8_0"


def test_a_command_that_names_a_model_is_no_router(tmp_path):
    (tmp_path / "p.ini").write_text(PRESETS)
    options = options_of("llama-server -m /m.gguf --models-preset p.ini", folder=tmp_path)
    assert (options.model.gguf, options.context) == ("/m.gguf", "max")
