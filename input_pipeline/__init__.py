"""From files to uint8 batches. It knows neither JAX nor the trainer, only rn50's plumbing.

`indexing.sources` turns a path into a `Manifest`, and `loading.batches` turns one of its splits
into batches.
"""
