"""The `ioukit` command."""
