"""The coordinator, which decides what step runs next and where each block goes. `loop.py` is its heart."""
