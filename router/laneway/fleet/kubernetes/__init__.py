"""Finds a pool's members in the EndpointSlices of a Kubernetes Service."""
