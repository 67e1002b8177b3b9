"""Numba support: decorators, the kernel cache, structs and hashing. It holds all private names."""
