"""The server: a supervisor, front ends that take the calls, and a worker for each device."""
