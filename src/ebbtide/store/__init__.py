"""What a cluster keeps on disk: a folder with a SQLite store, a lock and logs."""
