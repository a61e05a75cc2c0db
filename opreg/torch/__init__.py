"""After `import opreg.torch`, every op takes torch tensors. See docs/bridges.md."""

try:
    import torch  # noqa: F401
except ImportError as error:
    from opreg._errors import MissingExtraError

    raise MissingExtraError(
        f"opreg.torch needs PyTorch ({error}). Install it with: pip install 'opreg[torch]'"
    ) from error
