"""Finds where transformers' code for a model can be cut into pipeline stages, and makes one stage of it."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn


class LayerCall(NamedTuple):
    """Records one call of a decoder layer."""

    layer: nn.Module
    hidden: object
    result: object
    keeps_arguments: bool  # it put nothing in a dict or a list that it was given, as a layer that shares its KV does


def find_stack(model: Any) -> str | None:
    """Names the list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.ModuleList)]
    sizes = {name: sum(p.numel() for p in each.parameters()) for name, each in lists if len(each) == count}
    return max(sizes, key=sizes.__getitem__, default=None)


@contextlib.contextmanager
def recording_calls(layers: list[nn.Module]) -> Iterator[list[LayerCall]]:
    calls: list[LayerCall] = []
    sizes: list[list[int]] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        sizes.append(_container_sizes(args, kwargs))

    def after(layer: nn.Module, args: Any, kwargs: Any, result: object) -> None:
        calls.append(LayerCall(layer, _hidden(args, kwargs), result, sizes.pop() == _container_sizes(args, kwargs)))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, with_kwargs=True))
        yield calls


def is_chain(layers: list[nn.Module], calls: list[LayerCall], width: int) -> bool:
    """Tells whether each layer ran once, in order, and passed the next nothing but a hidden state of that width."""
    if not calls or [call.layer for call in calls] != layers:
        return False
    hidden = calls[0].hidden
    for call in calls:
        result, *others = call.result if isinstance(call.result, tuple) else (call.result,)
        fits = isinstance(result, Tensor) and result.ndim == 3 and result.shape[2] == width
        if call.hidden is not hidden or not (fits and call.keeps_arguments) or any(each is not None for each in others):
            return False
        hidden = result
    return True


class EagerStage:
    """Leaves a model only its `own` layers. The rest of its code still runs, and makes positions and masks."""

    def __init__(self, layers: nn.ModuleList, own: range, returns_tuple: bool) -> None:
        self.received: Tensor | None = None  # [rows, hidden], to replace the first layer's input
        self.result: Tensor | None = None  # the last layer's
        self._returns_tuple = returns_tuple
        layers[own[0]].register_forward_pre_hook(self._replace_input, with_kwargs=True)
        layers[own[-1]].register_forward_hook(self._keep_result)
        for layer in (each for index, each in enumerate(layers) if index not in own):
            layer.forward = self._pass_on
            for module in layer.modules():
                for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    setattr(module, name, None)

    def _pass_on(self, *args: Any, **kwargs: Any) -> object:
        return (_hidden(args, kwargs),) if self._returns_tuple else _hidden(args, kwargs)

    def _replace_input(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self.received is None:
            return None
        hidden, self.received = self.received[None].to(_hidden(args, kwargs).dtype), None
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def _keep_result(self, _: nn.Module, args: Any, result: Any) -> None:
        self.result = (result[0] if self._returns_tuple else result)[0]


def _hidden(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def _container_sizes(args: Any, kwargs: Any) -> list[int]:
    return [len(each) for each in (*args, *kwargs.values()) if isinstance(each, MutableMapping | list)]
