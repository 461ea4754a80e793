"""Decoding images and audio. These modules are imported only when decoded pixels or sound are asked for."""
