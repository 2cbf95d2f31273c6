"""One batched Gaussian process posterior, its kernels, and samplers of their hyperparameters."""
