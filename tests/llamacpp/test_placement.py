"""Experts and layers in host RAM: by key, by flag, and as planning chooses them."""

import pytest

from kvserve.backends.llamacpp.memory import predict_devices
from kvserve.core.units import GIB, MIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.gguf import describe_gguf
from tests.support import LLAMA_8B, codes, flag_value, planned

LAYERS, EXPERT, REST, MATRIX = 48, 110, 12, 200


def gguf(experts=True, **more):
    """Shaped like Qwen3-30B-A3B. Its sizes are whole MiB."""
    keys = {"block_count": LAYERS, "context_length": 262144, "embedding_length": 2048, "vocab_size": 151936}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 4, "feed_forward_length": 6144}
    keys |= {"attention.key_length": 128, "attention.value_length": 128, "expert_count": 128 * experts}
    block = {f"ffn_{part}{'_exps' * experts}": EXPERT for part in ("up", "gate", "down")} | {"attn_q": REST}
    sizes = {f"blk.{at}.{name}": size for at in range(LAYERS) for name, size in block.items()}
    sizes |= {"token_embd": MATRIX, "output": MATRIX}
    metadata = {f"qwen3moe.{key}": value for key, value in (keys | more).items()}
    tensors = {f"{name}.weight": size * MIB for name, size in sizes.items()}
    return describe_gguf(
        [{"metadata": metadata | {"general.architecture": "qwen3moe"}, "part_bytes": tensors}]
    )


MOE, DENSE = gguf(), gguf(experts=False)
WHOLE = LAYERS * (3 * EXPERT + REST) + MATRIX
AUTO = {"cpu_experts": "auto", "gpu_layers": "auto"}


def args(words):
    return {"backends.llamacpp.args": words.split()}


def plan(changes, model=MOE, gpu="rtx3060", **facts):
    return planned("llamacpp", {"context": "8k"} | changes, model=model, gpu=gpu, **facts)


def weights(chosen):
    devices = predict_devices(chosen.decision.resolved, chosen.settings)
    return [device.weights.likely // MIB for device in devices]


@pytest.mark.parametrize(
    ("changes", "model", "moved"),
    [
        ({"cpu_experts": 32}, MOE, 96),
        ({"cpu_experts": "all"}, MOE, 144),
        (args("-ncmoe 32 -ncmoe 3"), MOE, 96),
        (args("-cmoe -ncmoe 3"), MOE, 144),
        (args(r"-ot blk\.(1|2)\.ffn_up=CPU,blk\.[[:digit:]]\.ffn_down=CPU"), MOE, 12),
        (args("-ot blk.47=CUDA0 --cpu-moe"), MOE, 141),
        (args("--cpu-moe -ot blk.47=CUDA0"), MOE, 144),
        (args("--n-cpu-ffn 5"), MOE, 0),
        (args("--n-cpu-ffn 5"), DENSE, 15),
        ({"cpu_experts": 5}, DENSE, 0),
    ],
)
def test_moved_tensors_leave_the_gpu_for_the_host(changes, model, moved):
    chosen = plan(changes, model, "h100")
    assert (chosen.verdict, weights(chosen)) == ("yes", [WHOLE - moved * EXPERT])
    assert chosen.memory.host_bytes == (MATRIX + moved * EXPERT) * MIB


@pytest.mark.parametrize("value", ["exps", "exps=cpu", "exps=CUDA1", "(=CPU", "a{1,2}=CPU"])
def test_an_override_that_the_engine_refuses_is_an_error(value):
    assert codes(plan(args(f"-ot {value}"), gpu="h100"), "error") == ["llamacpp-value-refused"]


@pytest.mark.parametrize("gpu", ["rtx3060", "2xrtx3060", "rtx3060+t4"])
@pytest.mark.parametrize("context", ["8k", "64k"])
def test_auto_moves_the_fewest_experts_that_fit(gpu, context):
    chosen = plan(AUTO | {"context": context}, gpu=gpu)
    count, split = chosen.settings.cpu_experts, flag_value(chosen, "--tensor-split")
    assert (chosen.verdict, chosen.settings.gpu_layers) == ("yes", "all")
    assert flag_value(chosen, "--n-cpu-moe") == (str(count) if count else None)
    fixed = {"context": context} | (args(f"-ts {split}") if split else {})
    assert weights(plan(fixed | {"cpu_experts": count}, gpu=gpu)) == weights(chosen)
    assert not count or not plan(fixed | {"cpu_experts": count - 1}, gpu=gpu).memory.fits


def test_auto_fills_two_gpus_alike():
    chosen = plan(AUTO | {"context": "128k"}, gpu="2xrtx3060")
    first, second = (
        each.required.high for each in predict_devices(chosen.decision.resolved, chosen.settings)
    )
    assert chosen.settings.cpu_experts > 10
    assert abs(first - second) < GIB


def test_layers_move_only_after_all_experts():
    chosen = plan(AUTO | {"context": "model"})
    layers = chosen.settings.gpu_layers
    assert (chosen.verdict, chosen.settings.cpu_experts) == ("yes", "all")
    assert flag_value(chosen, "--n-gpu-layers") == str(layers)
    assert not plan({"context": "model", "cpu_experts": "all", "gpu_layers": layers + 1}).memory.fits


def test_the_context_is_chosen_along_with_the_placement():
    assert plan(AUTO | {"context": "auto"}).settings.context == 32768
    longest = plan({"context": "max", "cpu_experts": "all"}).settings.context
    assert plan({"context": "max", "cpu_experts": "auto"}).settings.context == longest > 65536
    whole = plan({"context": "max"}, gpu="rtx4090").settings
    assert plan(AUTO | {"context": "max"}, gpu="rtx4090").settings == whole
    short = plan(AUTO | {"context": "max"}, DENSE)
    assert short.verdict == "yes"
    assert 4096 <= short.settings.context < 16384
    assert short.settings.gpu_layers > 24


def test_a_shape_tells_the_experts_size_as_a_range():
    shape = LLAMA_8B | {"weights": "60GiB", "experts": 128}
    chosen = planned("llamacpp", {"context": "8k", "cpu_experts": "auto"}, shape=shape, gpu="rtx4090")
    assert chosen.verdict == "yes"
    assert chosen.memory.weights.low < chosen.memory.weights.high
    assert planned("llamacpp", args("-ot exps=CPU"), shape=shape, gpu="rtx4090").verdict == "unknown"


@pytest.mark.parametrize(("words", "severity"), [("--mmap", "warning"), ("--no-mmap", "error")])
def test_experts_that_outgrow_the_ram_must_be_mapped(words, severity):
    machine = Machine(named_machine("rtx3060").gpus, ram_bytes=8 * GIB, free_ram_bytes=8 * GIB)
    chosen = plan({"cpu_experts": "all"} | args(words), gpu=machine, version="b9222")
    assert "host-ram-short" in codes(chosen, severity)


def test_layers_on_the_cpu_free_no_unified_memory():
    assert not plan(AUTO, DENSE, "apple:16GiB").ok
    assert plan(AUTO, DENSE, "apple:24GiB").memory.fits


def test_llama_cpp_python_moves_layers_but_no_experts():
    chosen = planned("llamacpp-python", AUTO | {"context": "8k"}, model=MOE, gpu="rtx3060")
    assert (chosen.verdict, codes(chosen, "warning")[0]) == ("yes", "setting-unsupported")
    assert 16 < int(flag_value(chosen, "--n_gpu_layers")) < LAYERS
