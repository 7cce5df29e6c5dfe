"""`laneway demo --fleet`: a real gateway in front of emulated devices, for its status page."""
