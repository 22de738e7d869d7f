"""The sections of figures.py. Importing a module adds its tables to `tools.SECTIONS`."""
