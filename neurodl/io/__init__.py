"""Reading relations from files, and writing results."""
