"""Reads sentence-transformers' files, which say how a model embeds or reranks. It does not import torch.

They are side files, held under the names that a save gives them, such as 1_Pooling.config.json.
"""

import json
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardline_core.errors import SetupError, quote
from shardline_core.served import Pooling
from shardline_core.storage.store import Store
from shardline_workers.checkpoints.formats.manifest import flat_name
from shardline_workers.checkpoints.sources.hub import Repository
from shardline_workers.checkpoints.sources.side_files import CONFIG, read_side_files
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.specs.pooling import Dense, LayerNorm, Mode, Normalize, Pooler, StoredTensor

Size = Annotated[int, Meta(ge=1)]
Token = Annotated[int, Meta(ge=0)]

MODULES, SETTINGS, WEIGHTS = "modules.json", "config_sentence_transformers.json", "model.safetensors"
TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta", "camembert"))
MODEL_TYPES = {"embed": "SentenceTransformer", "rerank": "CrossEncoder"}
MAX_MODULES = 16
OLD_MODES: dict[str, Mode] = {  # in the order in which their results are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")  # of torch.nn
# The prompt that Qwen3-Reranker was trained on, and the instruction that its makers suggest.
YES_NO_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n'
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
YES_NO_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Module(Struct):
    """Is an entry of modules.json."""

    type: str
    path: Annotated[str, Meta(pattern=r"\A(\w[\w-]{0,63})?\Z")] = ""

    @property
    def kind(self) -> str:
        """Names one of the library's own classes without its package, which differs between releases."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class Settings(Struct):
    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


class TransformerConfig(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None


class DenseConfig(Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str | None = "torch.nn.Tanh"
    use_residual: bool = False


class LogitScoreConfig(Struct):
    true_token_id: Token
    false_token_id: Token | None = None


class PoolingModel(NamedTuple):
    """Holds what the files say: to the ranks, to the router, and of the longest text."""

    architecture: Architecture
    pooling: Pooling
    length: int


def read_module_files(store: Store, repository: Repository | None, files: dict[str, bytes]) -> dict[str, bytes]:
    """Reads the files that a model's modules.json calls for, if it has one."""
    if MODULES not in files:
        return {}
    modules = SentenceFiles(files, store.describe()).modules
    names = [SETTINGS, *(f"{each.path}/{CONFIG}" for each in modules if each.path and each.kind != "Normalize")]
    names += [f"{each.path}/{WEIGHTS}" for each in modules if each.path and each.kind in ("Dense", "LayerNorm")]

    def read(names: list[str]) -> dict[str, bytes]:
        if repository:
            for name in names:
                repository.download(name)
        return {flat_name(name): data for name, data in read_side_files(store, names).items()}

    return read(names) | next(filter(None, (read([name]) for name in TRANSFORMER_FILES)), {})


class SentenceFiles:
    """Interprets a model's side files as sentence-transformers does. `what` names the model in errors."""

    def __init__(self, files: dict[str, bytes], what: str) -> None:
        self._files, self._what = files, what
        self.modules: list[Module] = self._parse(MODULES, Annotated[list[Module], Meta(max_length=MAX_MODULES)], [])
        self._settings: Settings = self._parse(SETTINGS, Settings, {})

    @property
    def task(self) -> str | None:
        """Gives the task that the files imply, if any."""
        if self._settings.model_type == MODEL_TYPES["rerank"]:
            return "rerank"
        return "embed" if self.modules or self._settings.model_type == MODEL_TYPES["embed"] else None

    def noting(self, task: str) -> dict[str, bytes]:
        """Returns the file that must be added for these files to imply a task, so that a save remembers it."""
        if self.task == task or (self.task and self.modules):
            return {}
        return {SETTINGS: json.dumps(self._parse(SETTINGS, dict, {}) | {"model_type": MODEL_TYPES[task]}).encode()}

    def describe(self, model: Architecture) -> PoolingModel:
        """Completes the pooler that a model's config implies."""
        pooler = model.pooler
        assert pooler
        own = self.task in (None, pooler.task)  # files that were written for the other task do not apply
        settings, include_prompt = self._settings if own else Settings(), True
        width, pooled = 1 if pooler.stages else model.hidden, bool(pooler.stages)
        for module in self.modules if own else ():
            if module.kind == "Pooling" and not pooled:
                modes, include_prompt = self._pooling(module)
                pooler, width, pooled = replace(pooler, modes=modes), len(modes) * model.hidden, True
            elif module.kind == "LogitScore" and not pooled and not model.encoder:
                pooler, width, pooled = replace(pooler, tokens=self._logit_score(module, model)), 1, True
            elif module.kind in ("Dense", "LayerNorm", "Normalize") and pooled:
                pooler, width = self._with_stage(pooler, module, width)
            elif module.kind != "Transformer" or module is not self.modules[0] or module.path:
                raise SetupError(
                    f"{self._what} has the module {quote(module.type)} where it is not supported. Supported: a "
                    "Transformer in the model's own folder, Pooling or LogitScore, and Dense, LayerNorm and Normalize."
                )
        if pooler.stages[-1:] == (Normalize(),):
            pooler = replace(pooler, stages=pooler.stages[:-1], normalize=True)

        name = next((name for name in TRANSFORMER_FILES if name in self._files), TRANSFORMER_FILES[0])
        transformer: TransformerConfig = self._parse(name, TransformerConfig, {})
        prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
        if (default := settings.default_prompt_name) is not None and default not in prompts:
            raise SetupError(f"{SETTINGS} of {self._what} has no prompt named {quote(default)}, which is its default.")
        pooling = Pooling(
            task=pooler.task,
            dimensions=min(width, settings.truncate_dim or width),
            prompts=prompts,
            default_prompt="" if default is None else prompts[default],
            include_prompt=include_prompt,
            lower_case=transformer.do_lower_case,
            chat="message" in (transformer.modality_config or ()),
        )
        if pooler.task == "embed":
            pooler = replace(pooler, dimensions=settings.truncate_dim or 0)
        else:
            pooler, pooling = self._as_reranker(model, pooler, pooling, pooled, settings)
        longest = transformer.max_seq_length or self._tokenizer_config.get("model_max_length")
        length = min(int(longest), model.max_positions) if isinstance(longest, int) and longest > 0 else None
        return PoolingModel(replace(model, pooler=pooler), pooling, length or model.max_positions)

    def _as_reranker(
        self, model: Architecture, pooler: Pooler, pooling: Pooling, has_head: bool, settings: Settings
    ) -> tuple[Pooler, Pooling]:
        """Adds the score's activation and the form of a pair. A language model with no head answers yes or no."""
        template = self._files.get("chat_template.jinja", b"").decode(errors="replace")
        template = template or str(self._tokenizer_config.get("chat_template", ""))
        takes_pairs = all(f'"{role}"' in template.replace("'", '"') for role in ("query", "document"))
        pooling = replace(pooling, chat=pooling.chat or (takes_pairs and not self.modules))
        if not has_head and not model.encoder:
            vocabulary = self._vocabulary
            if not vocabulary.keys() >= {"yes", "no"} or not (pooling.chat or "<|im_start|>" in vocabulary):
                raise SetupError(
                    f"{self._what} cannot rerank. A language model needs the tokens yes and no, and either a chat "
                    "template with query and document turns, or Qwen's <|im_start|>."
                )
            pooler, pooling = (
                replace(pooler, tokens=(vocabulary["yes"], vocabulary["no"])),
                replace(pooling, dimensions=1),
            )
            if not pooling.chat:
                instruction = pooling.default_prompt or YES_NO_INSTRUCTION
                pooling = replace(pooling, pair_template=YES_NO_TEMPLATE, default_prompt=instruction)
        if pooling.dimensions != 1:
            raise SetupError(f"{self._what} cannot rerank, as it has no head that gives one score. Use --task embed.")
        config = self._parse(CONFIG, dict, {})
        nested = config.get("sentence_transformers")
        named = settings.activation_fn or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        named = named or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid"
        return replace(pooler, activation=self._activation(str(named))), pooling

    def _pooling(self, module: Module) -> tuple[tuple[Mode, ...], bool]:
        """Returns a Pooling module's modes, and whether it includes the prompt."""
        config = self._parse(name := f"{module.path}/{CONFIG}", dict)
        old = [mode for key, mode in OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
        named = config.get("pooling_mode") or old or "mean"
        modes: tuple[Any, ...] = tuple(named) if isinstance(named, list) else (named,)
        if unknown := [mode for mode in modes if mode not in get_args(Mode)]:
            known = ", ".join(get_args(Mode))
            raise SetupError(f"{name} of {self._what} has the pooling mode {quote(unknown[0])}. Supported: {known}.")
        return modes, bool(config.get("include_prompt", True))

    def _logit_score(self, module: Module, model: Architecture) -> tuple[int, ...]:
        config: LogitScoreConfig = self._parse(name := f"{module.path}/{CONFIG}", LogitScoreConfig)
        tokens = tuple(token for token in (config.true_token_id, config.false_token_id) if token is not None)
        if max(tokens) >= model.vocab_size:
            raise SetupError(f"{name} of {self._what} names the token {max(tokens)}, which is past the vocabulary.")
        return tokens

    def _with_stage(self, pooler: Pooler, module: Module, width: int) -> tuple[Pooler, int]:
        """Appends a module that takes vectors of that width, and returns the width of its results too."""
        if module.kind == "Normalize":
            return replace(pooler, stages=(*pooler.stages, Normalize())), width
        stage: Dense | LayerNorm = LayerNorm(module.path, width)
        if module.kind == "Dense":
            config: DenseConfig = self._parse(f"{module.path}/{CONFIG}", DenseConfig)
            activation = self._activation(config.activation_function or "torch.nn.Identity")
            stage = Dense(module.path, width, config.out_features, config.bias, activation, config.use_residual)
            width = config.out_features
        return replace(pooler, stages=(*pooler.stages, stage), stored=pooler.stored + self._tensors(stage)), width

    def _tensors(self, stage: Dense | LayerNorm) -> tuple[StoredTensor, ...]:
        from safetensors import SafetensorError, deserialize

        what = f"{stage.module}/{WEIGHTS} of {self._what}"
        if (data := self._files.get(f"{stage.module}.{WEIGHTS}")) is None:
            raise SetupError(f"{what} is missing. Save the model again with sentence-transformers, as safetensors.")
        try:
            found = dict(deserialize(data))
        except SafetensorError as error:
            raise SetupError(f"{what} is not a safetensors file: {error}") from error
        tensors, inner = [], "linear" if isinstance(stage, Dense) else "norm"
        for name, shape in stage.tensors.items():
            kind = name.rpartition(".")[2]
            tensor = found.get(key := "residual.weight" if kind == "residual" else f"{inner}.{kind}")
            if not tensor or tuple(tensor["shape"]) != shape or tensor["dtype"] not in ("F32", "F16", "BF16"):
                raise SetupError(f"{what} must have the tensor {key}, as floats of the shape {list(shape)}.")
            values = np.frombuffer(tensor["data"], {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor["dtype"]])
            wide = values.astype(np.uint32) << 16 if tensor["dtype"] == "BF16" else values.astype(np.float32)
            tensors.append(StoredTensor(name, wide.tobytes()))
        return tuple(tensors)

    def _activation(self, path: str) -> str:
        if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise SetupError(f"{self._what} has the activation {quote(path)}. Supported, of torch.nn: {known}.")
        return name.lower()

    @property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self._parse("tokenizer_config.json", dict, {})  # type: ignore[no-any-return]

    @property
    def _vocabulary(self) -> dict[str, int]:
        from tokenizers import Tokenizer

        try:
            return dict(Tokenizer.from_str(self._files["tokenizer.json"].decode("utf-8-sig")).get_vocab())
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise SetupError(f"{self._what} has no readable tokenizer.json, which names its yes and no.") from error

    def _parse(self, name: str, kind: Any, default: object = None) -> Any:
        """Reads a JSON file as that type. A file with no `default` content must exist."""
        if (data := self._files.get(flat_name(name))) is None and default is None:
            raise SetupError(f"{self._what} lacks {name}, which its {MODULES} calls for.")
        try:
            return msgspec.convert(default if data is None else json.loads(data), kind)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{name} of {self._what} is not valid: {error}.") from error
