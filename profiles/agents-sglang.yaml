# yaml-language-server: $schema=../docs/profile.schema.json
# Qwen3-8B on SGLang, for many agents that share a long system prompt and tool list.
# Meant for: --gpu h100
version: 1
backend: sglang
model:
  hf: Qwen/Qwen3-8B
  served_name: qwen8b
  shape:
    {layers: 36, attention_heads: 32, kv_heads: 8, head_dim: 128, max_context: 40960, weights: 15.26GiB,
     family: qwen3, hidden_size: 4096, ffn_size: 12288, vocab_size: 151936}
context: 32k
concurrency: 8    # eight full-length requests fit, even with no common prefix
max_requests: 64  # a shared prefix is stored once, so many more requests can run
memory_fraction: 0.9
kv_cache:
  prefix_caching: true
backends:
  sglang:
    # Schedule the requests with the longest cached prefix first.
    args: [--schedule-policy, lpm]
