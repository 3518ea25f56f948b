"""What clients may ask, checked and turned into the engine's requests. HTTP and Python share it."""
