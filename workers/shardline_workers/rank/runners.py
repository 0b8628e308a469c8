"""Chooses the runner that a model needs."""

from shardline_workers.engine.model_runner import BaseRunner, Runner
from shardline_workers.engine.spec import ReplicaSpec


def runner_class(spec: ReplicaSpec) -> type[BaseRunner]:
    if not spec.weights.architecture.eager:
        return Runner
    from shardline_workers.eager.runner import EagerRunner  # transformers' modelling code takes seconds to import

    return EagerRunner
