"""Reads what users give a command: its flags, its --config file and its data files."""
