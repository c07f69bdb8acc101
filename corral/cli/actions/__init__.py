"""The longer bodies of commands. A command imports its action only when it runs."""
