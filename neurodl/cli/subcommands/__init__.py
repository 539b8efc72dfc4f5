"""One module for each subcommand, with `SUMMARY`, `add_arguments` and `run_command`."""
