"""The NVIDIA back end. `colour`, `faults`, `guarding`, `layout` and `trial` import no CUDA library."""
