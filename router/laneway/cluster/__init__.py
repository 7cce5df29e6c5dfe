"""Makes several gateways act as one. No request ever waits for anything here."""
