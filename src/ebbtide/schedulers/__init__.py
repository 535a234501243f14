"""Where jobs queue. Each scheduler is found through the `ebbtide.schedulers` entry points."""
