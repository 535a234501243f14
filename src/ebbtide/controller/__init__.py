"""The controller: a synchronous step, and the shell that feeds it from real adapters."""
