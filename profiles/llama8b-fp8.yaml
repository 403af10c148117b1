# yaml-language-server: $schema=../docs/profile.schema.json
# Llama-3.1-8B on vLLM with an FP8 KV cache, which holds twice as many tokens as a 16-bit one.
# The model is gated, so set HF_TOKEN.
# Meant for: --gpu l40s
version: 1
backend: vllm
model:
  hf: meta-llama/Llama-3.1-8B-Instruct
  served_name: llama8b
  shape:
    {layers: 32, attention_heads: 32, kv_heads: 8, head_dim: 128, max_context: 131072, weights: 14.96GiB,
     family: llama, hidden_size: 4096, ffn_size: 14336, vocab_size: 128256}
context: 64k
memory_fraction: 0.92  # the fraction of the GPU that the whole server may use
kv_cache:
  precision: fp8
  prefix_caching: true
