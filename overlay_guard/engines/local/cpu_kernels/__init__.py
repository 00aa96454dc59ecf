"""Numba kernels that run a Llama-style model on an x86 CPU, with float32 arithmetic.

Every dot product is one chain of fused multiply-adds in index order. A token's result therefore
does not depend on the other tokens of its step, or on the number of threads.

The kernels take raw addresses and check no bounds. `CpuRunner` validates their input.
"""
