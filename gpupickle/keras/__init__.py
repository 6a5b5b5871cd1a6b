"""Open multi-GPU and CuDNN Keras files on one device."""

from gpupickle.keras.building import load_model

__all__ = ["load_model"]
