"""Helpers for imports, errors and processes. `import torch` loads this package, so this file imports nothing."""
