"""Memory that outlives an engine: regions, and the line to the router that keeps them."""
