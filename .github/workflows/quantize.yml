# Quantizes a model, gates it on KL, and keeps the artifact and the report.
# To use it in another repository, copy it, and have Install name qtool's git URL in the place of the dot.
name: Quantize a model

on:
  workflow_dispatch:
    inputs:
      model:
        description: A Hub id or an alias
        default: smollm2-135m
      spec:
        description: A preset, a file or inline JSON
        default: desktop
      text:
        description: A file of held-out text in this repository
        default: LICENSE
      max_kl:
        description: The gate
        default: "0.15"

permissions:
  contents: read

jobs:
  quantize:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env: # inputs reach the shell as variables, so that they stay text
      MODEL: ${{ inputs.model }}
      SPEC: ${{ inputs.spec }}
      TEXT: ${{ inputs.text }}
      MAX_KL: ${{ inputs.max_kl }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install .
      - name: Download
        run: qtool download "$MODEL"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - name: Quantize
        run: qtool quantize "$MODEL" --quant "$SPEC" --strict -o out/quantized
      - name: Gate
        run: qtool eval out/quantized --reference "$MODEL" --text "$TEXT" --limit 8 --max-kl "$MAX_KL" --report out/report.html
      - name: Export
        run: qtool export out/quantized -o out/model.so
      - name: Generate
        run: qtool generate out/model.so --chat --prompt "What is the capital of France?" --max-new-tokens 30
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }} # the report also says why a gate failed
        with:
          name: model
          path: |
            out/model.so
            out/report.html
