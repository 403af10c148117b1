#!/bin/sh
# Fail a CI job unless every profile passes without warnings on the GPU that you name.
# The runner needs no GPU and no engine. See docs/fleet.md for profiles that name their own GPU.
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

exec kvserve check "$@" --gpu "$gpu" --strict ${ENGINE_VERSION:+--engine-version "$ENGINE_VERSION"}
