"""cnnreg against Triton, Mosec and LitServe on a CPU."""
