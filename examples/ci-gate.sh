#!/bin/sh
# Fail a CI job unless each profile passes, with no warning, on the GPU that it is deployed to.
# The runner needs no GPU and no engine.
#
#   examples/ci-gate.sh l40s deploy/*.yaml
#   ENGINE_VERSION=0.26.0 examples/ci-gate.sh 2xh100 deploy/chat.yaml
set -u

if [ $# -lt 2 ]; then
    echo "usage: $0 GPU PROFILE..." >&2
    exit 2
fi
gpu=$1
shift

status=0
for profile in "$@"; do
    kvserve check "$profile" --gpu "$gpu" --strict \
        ${ENGINE_VERSION:+--engine-version "$ENGINE_VERSION"} || status=1
done
exit $status
