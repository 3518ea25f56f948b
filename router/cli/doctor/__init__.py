"""`bulkhead doctor`: tries this machine, with no model of the user's and no network."""
