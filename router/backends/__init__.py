"""Runs engines: as local processes, as other servers, or on a cluster. All have one interface."""
