"""The benchmarks: an asv suite, and a race against the peers, over one table of workloads."""
