# yaml-language-server: $schema=../docs/profile.schema.json
# A small chat model on the CPU, with an 8-bit KV cache. It needs no GPU.
version: 1
model:
  # The model is published as safetensors. For llama.cpp, kvserve converts it to GGUF once.
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
  served_name: smollm2
  # The check uses these dimensions when it cannot reach the Hugging Face Hub.
  shape:
    {layers: 30, attention_heads: 9, kv_heads: 3, head_dim: 64, max_context: 8192, weights: 257MiB,
     family: llama, hidden_size: 576, ffn_size: 1536, vocab_size: 49152, tied_embeddings: true}
context: 4k
kv_cache:
  precision: 8bit
  size: needed  # without this, vLLM and SGLang take most of the host's RAM
gpus: none
