"""A pytest plugin that puts another build of the native module in the installed one's place."""

import importlib.util
import os
import sys

import shardline_kernels.cpu

spec = importlib.util.spec_from_file_location("shardline_kernels.cpu._native", os.environ["EMULATED_NATIVE"])
shardline_kernels.cpu._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
