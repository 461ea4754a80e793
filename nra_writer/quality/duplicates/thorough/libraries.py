"""The thorough search's optional libraries."""

from importlib import import_module

from nra_reader.errors import UsageError


def require_libraries() -> None:
    """Raise a UsageError that says what to install, unless OpenCV and rensa both import."""
    for module, name in (("cv2", "OpenCV"), ("rensa", "rensa")):
        try:
            import_module(module)
        except ImportError as error:
            raise UsageError(
                f"The thorough search needs {name}, which did not load ({error}). "
                'In the project\'s folder: pip install ".[thorough]"'
            ) from None
