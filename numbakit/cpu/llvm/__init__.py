"""The primitives that Numba lacks, and the only raw LLVM IR in the package.

They work in compiled code only. The kernels outside this folder are plain Python written with
them.
"""
