"""What llama.cpp has only for some GGUF architectures (src/llama-arch.cpp and src/models/ in 1.0)."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FIRST_WITH_MTP = _names("qwen35 qwen35moe")
WITH_MTP = FIRST_WITH_MTP | _names(
    """bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next hy_v3 mellum mimo2
    nemotron_h_moe qwen3next qwen4exp step35 xing4_0"""
)
# To take back a wrong guess, they keep the recurrent state after each guessed token.
ROLL_BACK_STATE = _names(
    """bailingmoe3 clover_moe glm5-next inkling2 inkling2_loop kimi-k3 kimi-k31 lfm2 lfm2moe lfm3 nemotron_h
    nemotron_h_moe qwen35 qwen35moe qwen4exp"""
)
WITHOUT_TENSOR_SPLIT = _names(
    """bailingmoe3 bitnet clover_moe deepseek2 deepseek32 dots3note falcon-h1 flint gemma3n glm-dsa
    granitehybrid grok hy_v4 inkling2 inkling2_loop jamba kimi-k3 kimi-k31 kimi-linear laguna limite
    mamba mamba2 mellum minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral4 mpt nemotron_h
    nemotron_h_moe olmo2 olmoe plamo2 qwen3tts t5 xing4_0 zaya1"""
)
