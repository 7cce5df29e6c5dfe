"""The gRPC API, `laneway.v1`."""
