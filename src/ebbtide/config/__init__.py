"""The config file: its schema, and loading it with errors that name file, line and key."""
