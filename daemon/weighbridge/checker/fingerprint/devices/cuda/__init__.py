"""The fingerprint on CUDA. `tiles` plans launches without Triton, `launch` makes them, and the rest is Triton."""
