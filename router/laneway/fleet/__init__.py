"""The backends: their adapters, health, discovery and temperature, and the models on each."""
