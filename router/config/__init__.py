"""The YAML file: its schema, how it is read, and how changes to it are noticed."""
