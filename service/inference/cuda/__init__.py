"""The NVIDIA back end. `colour`, `faults` and `layout` import no CUDA library."""
