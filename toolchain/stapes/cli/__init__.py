"""The `stapes` command."""
