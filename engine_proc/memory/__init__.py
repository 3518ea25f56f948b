"""Regions of memory that outlive an engine, and the socket that hands them to the router."""
