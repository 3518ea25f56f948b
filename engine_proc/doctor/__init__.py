"""The part of `bulkhead doctor` that needs torch. It builds small models to test with."""
