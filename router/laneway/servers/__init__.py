"""The ways in: gRPC, the OpenAI API and the admin port. They only translate."""
