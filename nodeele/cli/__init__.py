"""The `nodeele` command: argument parsing, destination checks, output and exit statuses."""
