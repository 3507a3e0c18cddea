"""cnnreg against torch scripts on a GPU."""
