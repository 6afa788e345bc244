# The result of `make model` in int8, fitted to the original on its own data. Run this in `runs/data`:
#   pointmill quantize ../aerial --config THIS_FILE --out RUN
_base_: builtin-aerial.yaml
training:
  steps: 500
  learning_rate: 0.0001
quantization:
  mode: qat
  tolerance: 0.005
