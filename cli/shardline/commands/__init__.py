"""The subcommands that need no package of their own. They parse flags and print, and hold no part of the server."""
