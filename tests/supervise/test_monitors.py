"""Each engine's monitor, on what the engine really printed and answered."""

import json
import re
from pathlib import Path

import pytest

from kvserve.backends.contract.monitor import Reply, Samples, new_monitor
from kvserve.core.units import GIB, MIB
from kvserve.supervise.drain import lines_of
from tests.corpus import recorded

RECORDINGS = Path(__file__).with_name("recordings")
# A word of the recording's name -> what the quoted line and the fix must say.
FAILURES = {
    "bad-cache-type": ("Unsupported cache type", "precision"),
    "fa-with": ("argument", "args"),
    "missing": ("failed to open GGUF|does not exist", "model.gguf"),
    "port": ("bind|in use", "port"),
    "no-fa-quiet": ("Failed to create llama_context", "--verbose"),
    "quantized-v": ("requires flash_attn", "flash_attention"),
    "head-dim": ("does not divide", "16bit"),
    "block-size": ("does not divide", "16bit"),
    "hf-offline": ("not available in cache|failed to load model ''", "download"),
    "not-gguf": ("invalid magic", "download"),
    "truncated": ("file bounds", "download"),
    "out-of-memory": ("insufficient memory|failed to allocate", "Lower context"),
    "fail-oom.log": ("cudaMalloc failed", "Lower context"),
    "ctx-above-model": ("greater than the derived", "rope_scaling"),
    "no-kv-memory": ("No available memory|leave no GPU memory", "raise memory_fraction"),
    "low-fraction": ("leave no GPU memory", "raise memory_fraction"),
    "above-free": ("less than desired", "lower memory_fraction"),
    "-32k": ("maximum model length is (12096|23936)", "Lower context"),
    "kv-too-small": ("maximum model length is 128", "Lower context"),
    "fa-e5m2": ("not valid for this configuration", "precision"),
    "e5m2-eager": ("q_data_type", "precision: fp8"),
    "e5m2-triton": ("assert self.kv_cache_dtype", "precision: fp8"),
    "mla-fp8-block16": ("CUDA out of memory", "Lower memory_fraction"),
    "crowded": ("CUDA out of memory", "other programs"),
    "awq24-fp8-fit": ("must have dtype BF16", "16bit"),
    "fp8-refused": ("AVX-512", "precision"),
}
WITHOUT_AN_ERROR_LINE = ("b9222-fail-head-dim", "lcp-fail-bad-type")


def after(backend, path, argv=()):
    monitor = new_monitor(backend, argv)
    for line in lines_of(path.read_bytes()):
        monitor.read(line)
    return monitor


def observed(backend, log, argv=(), **pages):
    def ask(path, body=None):
        page = pages.get(path.rpartition("/")[2])
        return Reply(200, page.read_text()) if page and page.exists() else Reply(404)

    return after(backend, log, argv).observe(ask, "model")


def all_logs():
    root = recorded("")
    found = {
        "llamacpp": root.glob("llamacpp/recordings/logs/*"),
        "llamacpp-python": root.glob("llamacpp-python/recordings/lcp-[fl]*"),
        "vllm": [*root.glob("vllm/recordings/cpu*/*.log"), *root.glob("gpu-runs/recordings/vllm*/log.txt")],
        "sglang": [*root.glob("sglang/recordings/*.log"), *root.glob("gpu-runs/recordings/sglang*/log.txt")],
    }
    return [
        (backend, path, str(path.relative_to(root))) for backend, paths in found.items() for path in paths
    ]


def is_failure(name):
    return bool(re.search("fail|error|too-small|refused", name))


def test_every_recorded_failure_gets_its_cause_and_fix():
    failures = [each for each in all_logs() if is_failure(each[2])]
    assert len(failures) >= 53
    for backend, path, name in failures:
        found = after(backend, path).diagnosis()
        if any(part in name for part in WITHOUT_AN_ERROR_LINE):
            assert not (found and found.fix), name
            continue
        line, fix = next(expected for part, expected in FAILURES.items() if part in name)
        assert found, name
        assert re.search(line, found.line), (name, found)
        assert fix in (found.fix or ""), (name, found)


def test_no_recorded_start_is_taken_for_a_failure_and_each_tells_its_cache_type():
    starts = [each for each in all_logs() if not is_failure(each[2])]
    assert len(starts) >= 55
    for backend, path, name in starts:
        found = after(backend, path).diagnosis()
        assert not (found and found.fix), (name, found)
        is_silent = re.search("default-verbosity|lcp-log-prompt-cache", name)
        assert (observed(backend, path).k is None) == bool(is_silent), name


def test_gpu_runs_read_back_as_they_were_measured():
    expected = {
        "vllm-h100-llama-auto": ("bf16", "FLASH_ATTN", 16, True, 462928),
        "vllm-h100-llama24-noprefix": ("bf16", "FLASH_ATTN", 32, False, 54144),
        "vllm-h100-llama-e4m3-eager": ("fp8_e4m3", "FLASH_ATTN", 16, True, 929120),
        "vllm-h100-gptoss-fp8-skip": ("fp8_e4m3", "FLASH_ATTN", 16, True, 1649393),
        "vllm-h100-awq24-auto-fit": ("f16", "FLASH_ATTN", 16, True, 12096),
        "vllm-h100-mla-block16": ("bf16", "FLASH_ATTN_MLA", 16, True, 1454400),
        "vllm-h100-hybrid-auto": ("bf16", "FLASH_ATTN", 784, False, 286173),
        "sglang-h100-llama-auto": ("bf16", "fa3", 1, True, 410620),
        "sglang-h100-llama-e4m3": ("fp8_e4m3", "fa3", 1, True, 835401),
        "sglang-h100-llama-e5m2": ("fp8_e5m2", "triton", 1, True, 835400),
        "sglang-h100-mla-page16": ("bf16", "fa3", 16, True, 1261440),
        "sglang-h200-awq24-auto-32k": ("f16", "fa3", 1, True, 15200),
    }
    for run, figures in expected.items():
        folder = recorded("gpu-runs/recordings") / run
        pages = {"metrics": next(folder.glob("metrics*")), "server_info": folder / "server_info.json"}
        seen = observed(run.partition("-")[0], folder / "log.txt", models=folder / "v1_models.json", **pages)
        read = (seen.k, seen.attention_backend, seen.block_size, seen.prefix_caching, seen.capacity_tokens)
        assert read == figures, run
        assert (seen.gpu_layers, seen.attention_on_gpu) == ("all", True)
        assert seen.weights_bytes > 13 * GIB
        assert seen.kv_bytes > 2 * GIB
    assert seen.context == 15200


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("v1.0.0-dev-cuda-ok-32b-recipe", {"k": "q8_0", "v": "q4_0", "kv_bytes": 3328 * MIB}),
        (
            "v1.0.0-dev-cuda-ok-swa",
            {"capacity_tokens": 32768, "kv_bytes": 1853 * MIB, "attention_on_gpu": True},
        ),
        ("v1.0.0-dev-cuda-ok-hybrid", {"attention_on_gpu": True, "gpu_layers": "all"}),
        ("v1.0.0-dev-cuda-ok-mla", {"attention_on_gpu": True}),
        ("v1.0.0-dev-cuda-f16-conversion-warning", {"attention_on_gpu": True}),
        ("v1.0.0-dev-cuda-no-kv-offload", {"attention_on_gpu": False}),
        ("v1.0.0-dev-cuda-fa-auto-disabled", {"flash_attention": False, "attention_on_gpu": True}),
        ("v1.0.0-dev-cuda-fit-drops-layers", {"gpu_layers": 54, "flash_attention": True}),
        ("v1.0.0-dev-cuda-fit-shrinks-context", {"context": 14848}),
        ("v1.0.0-dev-cpu-ok-swa-np2", {"context": 4096, "capacity_tokens": 8192, "concurrency": 2}),
        ("b5649-cpu-ok-swa-np2", {"context": 4096, "capacity_tokens": 8192, "flash_attention": True}),
        ("b7700-cuda-ok-q8_0", {"attention_on_gpu": True, "context": 8192}),
        ("b9222-cpu-ok-hybrid", {"gpu_layers": 0, "kv_bytes": round(2.41 * MIB)}),
    ],
)
def test_llama_server_logs(log, expected):
    seen = observed("llamacpp", recorded(f"llamacpp/recordings/logs/{log}.log"))
    assert {key: getattr(seen, key) for key in expected} == expected


def test_attention_on_the_cpu_shows_in_the_graph_splits_unless_the_user_moved_work_there():
    log = RECORDINGS / "llama-server-1.0.0-attention-on-cpu.log"
    seen = observed("llamacpp", log)
    assert (seen.flash_attention, seen.gpu_layers, seen.attention_on_gpu) == (True, "all", False)
    assert observed("llamacpp", log, ["llama-server", "--cpu-moe"]).attention_on_gpu is None


def test_a_draft_model_is_not_taken_for_the_served_one(tmp_path):
    main = (RECORDINGS / "llama-server-1.0.0-attention-on-cpu.log").read_text()
    loading, _, slots = main.rstrip().rpartition("\n")
    draft = loading.replace("iq4_nl", "f16")
    (tmp_path / "log").write_text(f"{loading}\nsrv: loading draft model 'small.gguf'\n{draft}\n{slots}\n")
    seen = observed("llamacpp", tmp_path / "log")
    assert (seen.k, seen.context) == ("iq4_nl", 16384)


def test_the_layer_table_of_vllm_0_35(tmp_path):
    cases = recorded("vllm/recordings/no-gpu-0.35.0/planner-log-lines.txt").read_text().split("####")
    read = []
    for case in cases[1:]:
        (tmp_path / "log").write_text(case)
        seen = observed("vllm", tmp_path / "log")
        read.append((seen.attention_backend, seen.k))
    assert read[:2] == [("FLASHINFER", "fp8_e4m3"), ("FLASH_ATTN", "fp8_e4m3")]
    assert "GDN_ATTN" not in dict(read)


def test_counters_under_common_names():
    def counters(backend, path):
        return new_monitor(backend).counters(recorded(path).read_text())

    vllm = counters("vllm", "vllm/recordings/cpu-0.32.0/metrics-preempted.txt")
    assert (vllm.preemptions, vllm.requests, vllm.prefix_queries, vllm.evicted_tokens) == (1, 3, 270, None)
    sglang = counters("sglang", "sglang/recordings/1.0.1-metrics-after.txt")
    assert (sglang.prefix_hits, sglang.prefix_queries, sglang.preemptions, sglang.running) == (43, 101, 0, 0)
    for build, hits in (("b5649", None), ("b9222", None), ("v1.0.0-dev", 76)):
        replies = json.loads(recorded(f"llamacpp/recordings/endpoints/{build}.json").read_text())
        llama = new_monitor("llamacpp").counters(replies["metrics"]["body"])
        assert (llama.prefix_hits, llama.running, llama.cache_usage) == (hits, 0, None)
        assert all(llama.progress)


def test_samples_with_odd_labels_and_values():
    text = 'e:n{model="a \\"} b"} 2\ne:n_total 5\ne:n{model="c"} NaN\n# e:n 7\ne:n 1e1 1700000000\ne:n{'
    assert Samples(text, "e:").total("n") == 12
    assert Samples(text, "e:").total("absent") is None


@pytest.mark.parametrize("backend", ["vllm", "sglang", "llamacpp", "llamacpp-python"])
@pytest.mark.parametrize("body", ["", "null", "[1]", '{"data": 3, "kv_cache_dtype": null}', "<html>"])
def test_nonsense_from_an_engine_is_unknown(backend, body):
    seen = new_monitor(backend).observe(lambda path, request=None: Reply(200, body), "model")
    assert set(vars(seen).values()) == {None}


def test_an_unknown_error_is_quoted_from_its_first_line():
    monitor = new_monitor("vllm")
    for line in (
        "WARNING 12-25 05:51:12 [a.py:1] OSError: harmless",
        "KeyError: 'x'",
        "RuntimeError: see above",
    ):
        monitor.read(line)
    assert monitor.diagnosis().line == "KeyError: 'x'"


def test_an_import_error_that_sglang_ignores_is_not_the_cause():
    monitor = new_monitor("sglang")
    for line in (
        "OSError: libavutil.so.56: cannot open shared object file: No such file or directory",
        "[end of libtorchcodec loading traceback].",
        "[2026-12-25 20:25:43 PID596] Ignore import error when loading sglang.srt.models.mamba: no name",
        "RuntimeError: Found no NVIDIA driver on your system.",
    ):
        monitor.read(line)
    assert monitor.diagnosis().line.startswith("RuntimeError")
