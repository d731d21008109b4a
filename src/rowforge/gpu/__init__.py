"""The GPU back end: Triton kernels between cuBLAS and cuDNN calls, and CUDA graphs round it all."""
