"""What each subcommand of `bulkhead` does."""
