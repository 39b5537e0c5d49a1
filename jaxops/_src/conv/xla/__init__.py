"""The convolution in tuned JAX: `kernels` picks the steps, and `formulations` suits a CPU."""
