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
  # 3.25 GiB, where f16 takes 8 GiB. Keys are the sensitive half, so they keep 8 bits.
  # CUDA builds of llama.cpp from before September 2026 need equal types, and get q8_0 for both.
  k: q8_0
  v: q4_0
# No memory_fraction: the server was measured at 22,698 MiB, which is above 0.92 of the card.
backends:
  # The AWQ weights leave no room for 32k in 24 GB.
  vllm: &awq
    context: 8k
    model:
      shape: {weights: 18.1GiB, quantization: awq, weight_type: int4}
  sglang:
    <<: *awq
    # SGLang's own default on 24 GB is less than the weights take.
    memory_fraction: 0.95
    chunked_prefill: 2048
    # fa3, the default on an H100, is not known to pair an FP8 cache with an f16 model.
    attention_backend: flashinfer
