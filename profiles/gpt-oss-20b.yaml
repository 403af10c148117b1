# yaml-language-server: $schema=../docs/profile.schema.json
# gpt-oss-20b on vLLM with an FP8 KV cache. On Ampere cards, no attention backend supports both FP8
# and this model's attention sinks.
# Meant for: --gpu h100
version: 1
backend: vllm
model:
  hf: openai/gpt-oss-20b
  shape:
    {layers: 24, attention_heads: 64, kv_heads: 8, head_dim: 64, sinks: true, max_context: 131072,
     weights: 12.82GiB, family: gpt_oss, hidden_size: 2880, ffn_size: 11520, vocab_size: 201088,
     experts: 32, quantization: mxfp4, weight_type: mxfp4,
     groups: [{layers: 0-22/2, sliding_window: 128}]}
context: 128k
concurrency: 8
kv_cache:
  precision: fp8
  # Every second layer has a sliding window of only 128 tokens. Those layers stay at 16 bits.
  skip_layers: [sliding_window]
