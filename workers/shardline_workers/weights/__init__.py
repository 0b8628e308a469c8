"""Where weights come from, and how they are cut, quantized and loaded."""
