"""The NVIDIA back end. `colour`, `faults`, `layout` and `trial` import no CUDA library."""
