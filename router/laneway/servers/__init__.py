"""The gRPC, HTTP and admin servers, which translate between their protocols and the gateway."""
