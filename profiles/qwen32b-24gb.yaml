# yaml-language-server: $schema=../docs/profile.schema.json
# Qwen2.5-32B with a 32k context on one 24 GB card.
# Meant for: --gpu rtx4090
version: 1
backend: llamacpp
model:
  gguf: bartowski/Qwen2.5-32B-Instruct-GGUF:Q4_K_M
  hf: Qwen/Qwen2.5-32B-Instruct-AWQ
  served_name: qwen32b
  shape:
    {layers: 64, attention_heads: 40, kv_heads: 8, head_dim: 128, max_context: 32768, weights: 18926MiB,
     dtype: f16, family: qwen2, hidden_size: 5120, ffn_size: 27648, vocab_size: 152064}
context: 32k
flash_attention: on  # a quantized V cache needs it
kv_cache:
  # This cache takes 3.25 GiB, and f16 would take 8 GiB. Keys are more sensitive, so they keep 8 bits.
  # CUDA builds of llama.cpp from before September 2026 need the same type for K and V.
  # They get q8_0 for both, which may not fit at 32k.
  k: q8_0
  v: q4_0
# memory_fraction is unset: the server was measured at 22,698 MiB, more than 0.92 of the card.
backends:
  # vLLM and SGLang load the AWQ weights, which leave no room for a 32k context on this card.
  vllm: &awq
    context: 8k
    model:
      shape: {weights: 18.1GiB, quantization: awq, weight_type: int4}
  sglang:
    <<: *awq
    # SGLang's default fraction leaves too little memory for the KV cache on this card.
    memory_fraction: 0.95
    chunked_prefill: 2048
    # fa3, the default on an H100, may not support an FP8 cache with a float16 model.
    attention_backend: flashinfer
