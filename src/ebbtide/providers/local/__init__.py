"""Machines that are processes on this computer."""
