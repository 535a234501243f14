"""A cloud and a scheduler on virtual time, and a shell that drives the real controller step against them."""
