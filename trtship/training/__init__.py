"""Training for the reference architectures. The runtime does not depend on this package."""
