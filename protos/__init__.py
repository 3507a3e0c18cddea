"""The gRPC API: .proto files and the stubs that `make protos` generates from them."""
