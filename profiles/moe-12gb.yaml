# yaml-language-server: $schema=../docs/profile.schema.json
# Qwen3-30B-A3B with a 32k context on one 12 GB card. About 10 GiB of its experts stay in host RAM.
# Meant for: --gpu rtx3060
version: 1
backend: llamacpp
model:
  gguf: unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M
  served_name: qwen30b
  shape:
    {layers: 48, attention_heads: 32, kv_heads: 4, head_dim: 128, max_context: 40960, weights: 17.3GiB,
     dtype: f16, family: qwen3moe, hidden_size: 2048, ffn_size: 6144, vocab_size: 151936, experts: 128}
context: 32k
# Each token uses only 8 of a layer's 128 experts, so moving experts to RAM costs far less speed
# than moving whole layers.
cpu_experts: auto
flash_attention: on  # a quantized V cache needs it
kv_cache:
  precision: 8bit  # a smaller KV cache leaves room for more experts on the GPU
