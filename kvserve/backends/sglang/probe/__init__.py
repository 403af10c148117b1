"""Runs in SGLang's own Python: its parser, its checks, and its scheduler up to the attention backend."""
