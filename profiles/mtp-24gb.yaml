# yaml-language-server: $schema=../docs/profile.schema.json
# Qwen3.6-27B with multi-token prediction and a 96k context on one 24 GB card.
# Meant for: --gpu rtx3090
version: 1
backend: llamacpp
model:
  gguf: unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M  # most other GGUFs omit the prediction layer
  served_name: qwen27b
  vision: off  # frees the vision projector's memory for a longer context
  shape:
    {layers: 64, attention_heads: 24, kv_heads: 4, head_dim: 256, max_context: 262144, weights: 16GiB,
     dtype: f16, family: qwen35, hidden_size: 5120, ffn_size: 17408, vocab_size: 248320,
     groups: [{layers: 0-60/4 1-61/4 2-62/4, state: {kind: gated-delta, conv_values: 30720, ssm_values: 786432}}]}
context: 96k
max_requests: 1  # each running request keeps a copy of the recurrent state for every draft token
speculation: {method: mtp, tokens: 3}
flash_attention: on  # a quantized V cache needs it
kv_cache:
  precision: 8bit
