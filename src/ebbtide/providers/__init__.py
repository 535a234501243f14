"""Where machines come from. Each provider is found through the `ebbtide.providers` entry points."""
