from tests.support.backends import kernels

__all__ = ["kernels"]
