"""The ops that models are written in, and the back ends that run them."""

import os

if int(os.environ.get("SHARDLINE_EMULATED_GPUS") or 0):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which torch may do at any time
