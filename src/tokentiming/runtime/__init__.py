"""The device-independent model runtime: the `Backend` protocol, caches, lowering and costs."""
