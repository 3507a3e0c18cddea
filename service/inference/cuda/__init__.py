"""The NVIDIA back end. Only `backend` and `kernel` import CUDA libraries."""
