"""The CPU, CUDA and SYCL backends, what each must provide, and what they share."""
