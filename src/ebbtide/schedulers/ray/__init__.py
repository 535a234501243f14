"""Ray, with ebbtide in the place of its autoscaler."""
