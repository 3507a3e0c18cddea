"""The gRPC server: a supervisor, front ends that speak gRPC, and a worker for each device."""
