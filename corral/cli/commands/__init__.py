"""The subcommands of `corral`."""
