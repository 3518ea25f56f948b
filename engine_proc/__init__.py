"""The engine: the code that runs in a model's own process, and the protocol that it speaks.

The router imports only `protocol`. To follow a request, read `core.loop`, `core.intake` and
`core.engine`. To follow a start, read `process.main` and `loading.load`.
"""
