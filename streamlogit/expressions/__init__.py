"""The expression language: `parser` builds a typed tree, `compiler` flattens it to instructions,
and `interpreter` executes those in a kernel.
"""
