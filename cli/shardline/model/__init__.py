"""From a model's name to weights that fit the machines: pinning, sizing, calibrating and converting."""
