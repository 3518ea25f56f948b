"""The part of `bulkhead doctor` that needs torch: small models to try a machine with."""
