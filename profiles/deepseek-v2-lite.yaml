# yaml-language-server: $schema=../docs/profile.schema.json
# DeepSeek-V2-Lite on vLLM. It uses multi-head latent attention (MLA), which caches one vector
# of 576 values per token and layer instead of keys and values.
# Meant for: --gpu h100
version: 1
backend: vllm
model:
  hf: deepseek-ai/DeepSeek-V2-Lite-Chat
  served_name: deepseek
  shape:
    {layers: 27, attention_heads: 16, kv_lora_rank: 512, qk_rope_head_dim: 64, max_context: 163840,
     weights: 29.26GiB, family: deepseek_v2, hidden_size: 2048, ffn_size: 10944, vocab_size: 102400,
     experts: 64}
context: 32k
concurrency: 16
kv_cache:
  precision: 16bit  # the cache takes only 30 KiB per token even at 16 bits
  block_size: auto  # a fixed size can force a slower attention backend
