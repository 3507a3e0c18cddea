"""Everything that runs a registered version: inference, gRPC and batch scoring."""
