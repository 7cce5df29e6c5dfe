"""Simulation, planning and the emulated fleet. The gateway imports none of it."""
