"""The command line: one file for each subcommand. Only this package reads flags or exits."""
