"""Exit with 0 if the server at ADDRESS, which shows CERTIFICATE, is serving. Health needs no token."""

import sys
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

address, certificate = sys.argv[1:]
credentials = grpc.ssl_channel_credentials(Path(certificate).read_bytes())
with grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(None if health.status == health.SERVING else "not serving")
