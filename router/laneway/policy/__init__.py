"""What the operator's policy says of a call: its tenant, its class and where it may go."""
