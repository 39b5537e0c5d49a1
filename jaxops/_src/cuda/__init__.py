"""The CUDA back end: kernels that ship as source, and are compiled when JAX lowers a call."""
