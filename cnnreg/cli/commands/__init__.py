"""Each public click command in these modules is a subcommand of `cnnreg`."""
