#!/bin/sh
# From the Hub to a checked artifact. The first step that fails stops it, with qtool's exit code.
#
#     examples/pipeline.sh MODEL TEXT OUT
#
# TEXT is held-out text to gate on, and OUT a folder for the results. SPEC, MAX_KL and FORMAT may be set.
set -eu
[ $# = 3 ] || { echo "usage: $0 MODEL TEXT OUT" >&2; exit 2; }
text=$2 out=$3 format=${FORMAT:-so}

source=$(qtool download "$1")
qtool quantize "$source" --quant "${SPEC:-desktop}" --strict --force -o "$out/quantized"
qtool eval "$out/quantized" --reference "$source" --text "$text" --limit 8 --max-kl "${MAX_KL:-0.15}" \
    --report "$out/report.html" --force --json >"$out/scores.json"
qtool export "$out/quantized" --force -o "$out/model.$format"
qtool generate "$out/model.$format" --chat --prompt "What is the capital of France?" --max-new-tokens 30
