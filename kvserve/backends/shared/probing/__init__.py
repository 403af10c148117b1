"""What the probes of vLLM and SGLang share. All of it runs in the engine's Python, and none in kvserve's."""
