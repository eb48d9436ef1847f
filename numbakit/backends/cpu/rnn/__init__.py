"""The gate kernels, and the packed engine of the recurrent layers."""
