"""A profile keeps what a command means, not how it is spelt."""

# ruff: noqa: E501 (a pasted command reads best on one line)

import pytest

from kvserve.backends import get_backend
from kvserve.backends.llamacpp.overrides import EXPERTS
from kvserve.planning.passed_args import absorb
from tests.importing.support import imported, messages, options_of, profile_of

VLLM, SGLANG = "vllm serve org/m", "sglang serve --model-path org/m"
LLAMA, PYTHON = "llama-server -m /m.gguf", "python -m llama_cpp.server --model /m.gguf"
GIB = 2**30


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{VLLM} --max-model-len 32k", {"context": 32000}),
        (f"{VLLM} --max-model-len 32K", {"context": 32768}),
        (f"{VLLM} --max-model-len auto", {"context": "max"}),
        (VLLM, {"context": "model", "server.host": "0.0.0.0", "kv_cache.precision": "auto"}),
        ("vllm serve /data/m", {"model.served_name": "/data/m"}),
        (f"{VLLM} --enable-prefix-caching False", {"kv_cache.prefix_caching": False, "args": ()}),
        (f"{VLLM} --kv-cache-memory 8G", {"kv_cache.size": 8 * GIB}),
        (f"VLLM_ATTENTION_BACKEND=FLASHINFER {VLLM}", {"attention_backend": "FLASHINFER", "env": {}}),
        (f"CUDA_VISIBLE_DEVICES=2,3 {VLLM} -tp 2", {"gpus": (2, 3), "parallel.tensor": 2, "env": {}}),
        (f"CUDA_VISIBLE_DEVICES= {VLLM}", {"gpus": ()}),
        (f"{VLLM} --nnodes 2 --node-rank 1 --master-addr h --headless", {"parallel.nodes": 2, "args": ()}),
        (f"{VLLM} --seed 1 --port 1 -q awq --enforce-eager", {"args": ("--seed", "1", "-q", "awq", "--enforce-eager")}),
        (f"{VLLM} --served-model-name a $MORE", {"model.served_name": "a"}),
        (f"{VLLM} --max-model-len 32,768 --gpu-memory-utilization 0,92", {"context": 32768, "memory_fraction": 0.92}),
        (f"{VLLM} --gpu-memory-utilization 92% --kv-cache-dtype FP8", {"memory_fraction": 0.92, "kv_cache.precision": "fp8_e4m3"}),
        (VLLM + """ --rope-scaling '{"rope_type":"yarn","factor":4.0}'""", {"model.rope_scaling.factor": 4, "args": ()}),
        (f"{VLLM} --enable-chunked-prefill --max-num-batched-tokens 4096", {"chunked_prefill": 4096, "args": ()}),
        (f"{VLLM} -O3", {"args": ("--optimization-level", "3")}),
        (f"{LLAMA} -ctk Q8_0 -fa ON", {"kv_cache.k": "q8_0", "flash_attention": "on"}),
        (f"{LLAMA} -ot blk.(1|2).ffn=CPU -c 512", {"args": ("-ot", "blk.(1|2).ffn=CPU"), "context": 512}),
        ("llama serve -m /m.gguf -c 512", {"backend": "llamacpp", "context": 512}),
        ("MODEL=/m.gguf uvicorn --factory llama_cpp.server.app:create_app --port 81", {"model.gguf": "/m.gguf", "server.port": 81}),
        (SGLANG, {"context": "max", "server.port": 30000, "server.host": "127.0.0.1"}),
        (f"{SGLANG} --context-length 32Ki --tp 2", {"context": 32768, "parallel.tensor": 2}),
        (f"{SGLANG} --mem-fraction-static 0.83", {"memory_fraction": None, "args": ("--mem-fraction-static", "0.83")}),
        (f"{SGLANG} --enable-hierarchical-cache --hicache-size 9", {"kv_cache.offload": 9 * 10**9, "args": ()}),
        (f"{SGLANG} --device cpu", {"gpus": (), "args": ()}),
        (f"{SGLANG} --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4", {"speculation.method": "mtp", "speculation.tokens": 3, "args": ()}),
        (f"""{VLLM} --speculative-config '{{"model": "org/head"}}'""", {"speculation.method": None, "args": ("--speculative-config", '{"model": "org/head"}')}),
        (f"{SGLANG} --speculative-algorithm EAGLE3 --speculative-draft-model-path org/d", {"speculation.method": "eagle3", "speculation.model.hf": "org/d", "args": ()}),
        (f"{SGLANG} --enable-lora --lora-paths sql=org/a org/b", {"model.adapters": {"sql": "org/a", "org/b": "org/b"}, "args": ()}),
        (f"{SGLANG} --tp 4 --ep-size 4 --dcp-size 2 --dp 2", {"parallel.expert": True, "parallel.context": 2, "parallel.data": 2, "args": ()}),
        (f"{SGLANG} --tp 8 --dp 8 --enable-dp-attention", {"parallel.data": 1, "args": ("--dp", "8", "--enable-dp-attention")}),
        (f"{SGLANG} --disable-multimodal", {"model.vision": "off", "args": ()}),
        ("python -m sglang.launch_server --model org/m", {"model.hf": "org/m", "args": ()}),
        (f"{LLAMA} -c 32768 -np 4", {"context": 8192, "concurrency": 4, "max_requests": None}),
        (f"{LLAMA} -c 32768 -np 4 -kvu", {"context": 32768, "concurrency": 1, "max_requests": 4, "args": ()}),
        (f"{LLAMA} -c 32768", {"context": 32768, "concurrency": 1, "max_requests": 4}),
        (f"{LLAMA} -c 0 -np 6", {"context": "model", "concurrency": 1, "max_requests": 6}),
        (LLAMA, {"context": "max", "kv_cache.offload": "auto", "server.port": 8080}),
        (f"{LLAMA} -cram -1", {"args": ("-cram", "-1")}),
        (f"{LLAMA} -fa -ub 256", {"flash_attention": "on", "chunked_prefill": 256}),
        (f"{LLAMA} -fa off --temp=0.5", {"flash_attention": "off", "args": ("--temp", "0.5")}),
        (f"{LLAMA} -ctk q8_0 -ctv q4_0", {"wanted_types": ("q8_0", "q4_0")}),
        (f"{LLAMA} --context-shift", {"kv_cache.overflow": "shift", "kv_cache.keep_tokens": 0}),
        (f"{LLAMA} --context-shift --keep -1", {"kv_cache.overflow": "shift", "args": ("--keep", "-1")}),
        (f"{LLAMA} --rope-scaling yarn --rope-scale 4", {"model.rope_scaling.factor": 4, "args": ()}),
        (f"{LLAMA} --rope-scaling yarn", {"model.rope_scaling": None, "args": ("--rope-scaling", "yarn")}),
        (f"LLAMA_ARG_CTX_SIZE=1 LLAMA_ARG_JINJA=1 {LLAMA} -c 512", {"context": 512, "args": ("--jinja",), "env": {}}),
        (f"LLAMA_ARG_NO_CACHE_PROMPT=0 {LLAMA}", {"kv_cache.prefix_caching": False}),
        ("llama-server -hf org/r -hff m-Q8_0.gguf", {"model.gguf": "org/r:m-Q8_0.gguf"}),
        ("llama-server -mu https://huggingface.co/org/r/resolve/main/m.gguf", {"model.gguf": "org/r:m.gguf"}),
        (PYTHON, {"context": 2048, "gpu_layers": 0, "flash_attention": "off"}),
        (f"{LLAMA} -c 8192", {"cpu_experts": "auto", "gpu_layers": "auto", "args": ()}),
        (f"{LLAMA} -ngl auto --fit on", {"cpu_experts": "auto", "gpu_layers": "auto", "context": "max", "args": ()}),
        (f"{LLAMA} --fit off", {"cpu_experts": 0, "gpu_layers": "all", "context": "model"}),
        (f"{LLAMA} -ncmoe 20 -ncmoe 3", {"cpu_experts": 20, "gpu_layers": "all", "args": ()}),
        (f"{LLAMA} -ot blk.1=CUDA0 -ncmoe 2", {"cpu_experts": 0, "args": ("-ot", "blk.1=CUDA0", "--override-tensor", rf"blk\.(0|1){EXPERTS}=CPU")}),
        (f"{LLAMA} --spec-type draft-mtp --spec-draft-n-max 2", {"speculation.method": "mtp", "speculation.tokens": 2, "args": ()}),
        (f"{LLAMA} --spec-type ngram-mod --spec-type draft-mtp", {"args": ("--spec-type", "ngram-mod,draft-mtp")}),
        (f"{LLAMA} -hfd org/small:Q8_0 --draft-max 8", {"speculation.model.gguf": "org/small:Q8_0", "speculation.tokens": 8}),
        (f"{LLAMA} --no-mmproj --lora /a.gguf --lora /b.gguf", {"model.vision": "off", "model.adapters": {"a": "/a.gguf", "b": "/b.gguf"}}),
        (f"{PYTHON} --type_k 8 --type_v 2 --flash_attn True", {"wanted_types": ("q8_0", "q4_0"), "flash_attention": "on"}),
        (f"PORT=1 N_CTX=1 {PYTHON} --port 2 --n_ctx 2", {"server.port": 1, "context": 2, "env": {}}),
        ("python -m llama_cpp.server --hf_model_repo_id org/r --model '*q8_0.gguf'", {"model.gguf": "org/r:q8_0"}),
    ],
)  # fmt: skip
def test_settings(text, expected):
    result = imported(text)
    profile, backend = profile_of(result), get_backend(result.backend)
    for key, value in expected.items():
        found = profile.options(backend.name)
        for part in key.split("."):
            found = getattr(found, part)
        assert found == value, key
    assert absorb(backend, backend.assume(backend.newest), profile).findings == []


def test_defaults_are_those_of_the_release():
    tree = imported(f"{LLAMA} -np 2", version="b5649").tree
    assert (tree["context"], tree["gpu_layers"], tree["kv_cache"]["overflow"]) == (2048, 0, "shift")
    assert imported(LLAMA, version="1.0.0").tree["server"] == {"port": 9931}


def test_a_placeholder_for_a_token_does_not_hide_the_real_one():
    options = options_of("HF_TOKEN='<YOUR_TOKEN>' EOS_TOKEN='<eos>' vllm serve org/model")
    assert options.env == {"EOS_TOKEN": "<eos>"}


def test_a_removed_flag_is_not_taken_for_the_start_of_a_newer_one():
    result = imported(f"{VLLM} --device cpu")
    assert result.tree["backends"]["vllm"]["args"] == ["--device", "cpu"]
    assert "knows has --device" in messages(result, "warning")
