"""The real scheduler on a virtual clock, against modelled devices. Every figure is emulated."""
