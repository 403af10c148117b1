#!/bin/sh
# Start a server in the background, ask it one question, and stop it whatever happens.
# The arguments go to `kvserve up`; the profile must not ask for an API key.
#
#   examples/ask-once.sh quickstart
#   PORT=8100 examples/ask-once.sh my-profile.yaml --set context=2k
set -eu

name=ask-once-$$
port=${PORT:-8000}

# `down` fails if the server never started, and that must not change this script's exit code.
trap 'kvserve down "$name" >&2 || true' EXIT
trap 'exit 130' INT TERM

# This returns once the server is ready and its settings are verified.
kvserve up --detach "$@" --set name="$name" --set model.served_name=demo \
    --set server.host=127.0.0.1 --set server.port="$port" >&2

curl -fsS --noproxy '*' "http://127.0.0.1:$port/v1/chat/completions" \
    -H 'Content-Type: application/json' \
    -d '{"model": "demo", "temperature": 0, "max_tokens": 16,
         "messages": [{"role": "user", "content": "What is the capital of France?"}]}'
echo
