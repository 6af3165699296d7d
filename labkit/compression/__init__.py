"""Making gradients smaller on the wire, and summing them in that form.

- `base`: what a compressor is.
- `quantization`, `sparsification` and `low_rank`: the built-in ones, by family.
- `compressors`: from a setting to a compressor.
- `codec`: a compressor applied to a bucket of tensors, with error feedback.
- `compressed`: collectives over packed gradients.
"""
