"""XLA's description of a cuDNN convolution: as bytes, as JSON, in HLO and in autotune files."""
