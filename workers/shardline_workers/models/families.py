"""The model class for each `Architecture.family`."""

from shardline_workers.models.llama import Llama

FAMILIES = {"llama": Llama}
