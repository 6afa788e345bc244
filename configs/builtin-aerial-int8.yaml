# The built-in model in int8, fitted to the original on its own data. Run this in that data's folder:
#   pointmill quantize aerial --config THIS_FILE --out RUN
_base_: builtin-aerial.yaml
training:
  steps: 500
  learning_rate: 0.0001
quantization:
  mode: qat
  tolerance: 0.005
