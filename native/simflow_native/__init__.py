"""simflow's numba kernels: arrays in, arrays out. Not a public interface."""
