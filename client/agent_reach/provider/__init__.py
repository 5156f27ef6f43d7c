"""The provider side of the library: registers an endpoint and serves its handler on each channel."""
