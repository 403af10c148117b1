"""Serve a profile from Python, ask it one question, and stop it.

python examples/serve_from_python.py [PROFILE]
"""

import sys

import httpx

import kvserve

profile = sys.argv[1] if len(sys.argv) > 1 else "quickstart"
try:
    with kvserve.serve(profile, report=print) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        request = {"model": server.model, "messages": [question], "max_tokens": 16, "temperature": 0}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=120, trust_env=False)
        print(reply.json()["choices"][0]["message"]["content"])
except kvserve.KvserveError as error:
    sys.exit(str(error))
