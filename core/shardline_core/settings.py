"""Every setting, declared once. The flags, their help and docs/serving.md's table are made from these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from shardline_core.errors import without_secrets

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_SERVICE = "default"
SPECULATE_MODES = ("auto", "off", "ngram", "self", "mtp")  # any other value of --speculate is a draft model
# vLLM's names for values of --dtype, --task and --kv-dtype.
SYNONYMS = {"half": "float16", "float": "float32", "embedding": "embed", "score": "rerank"}
SYNONYMS |= dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head"), "fp8")
SYNONYMS |= {"int8_per_token_head": "int8"}
# At the usual 700, the collector runs all through the import of torch, and several times in each step that is relayed.
GC_THRESHOLD = 20_000


def about(description: str, *, alias: str = "", env: str = "", default: str = "", listed: bool = False) -> Meta:
    """Describes a flag.

    `alias` holds vLLM's names for it, `default` explains a computed default, and a `listed` flag may repeat or have
    commas.
    """
    return Meta(description=description, extra={"alias": alias, "env": env, "default": default, "listed": listed})


Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, Meta(ge=1, le=4096)]
Seconds = Annotated[float, Meta(ge=0, le=86400)]
Gigabytes = Annotated[float, Meta(ge=0, le=1e6)]
Port = Annotated[int, Meta(ge=0, le=65535)]


class ModelSettings(Struct, frozen=True, kw_only=True):
    """Says which model to load and how to run it."""

    model: str = DEFAULT_MODEL
    task: Annotated[
        Literal["auto", "generate", "embed", "rerank", "pooling"],
        about("What the model is served for. auto reads its files; so does pooling, which never generates."),
    ] = "auto"
    revision: Annotated[str | None, about("A branch, tag or commit of a hub model.", default="main")] = None
    model_config: Annotated[
        str | None, about("A config.json, or a folder or hub id that has one.", alias="--hf-config-path")
    ] = None
    hf_overrides: Annotated[dict[str, Any], about("JSON that replaces values of the config.")] = field(
        default_factory=dict
    )
    mm_processor_kwargs: Annotated[
        dict[str, Any], about('JSON that changes how large an image is kept, such as {"max_pixels": 401408}.')
    ] = field(default_factory=dict)
    load_format: Annotated[
        Literal["auto", "safetensors", "tensorizer", "gguf", "dummy"], about("dummy makes random weights.")
    ] = "auto"
    key_file: Annotated[str | None, about("The key of an encrypted checkpoint: a file or a URI.")] = None
    readers: Annotated[Annotated[int, Meta(ge=1, le=64)], about("Reads of a checkpoint that a rank runs at once.")] = 4
    device: Annotated[Literal["auto", "cpu", "cuda"], about("auto takes GPUs if there are any.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        about("The weights' type; auto is the checkpoint's, half is float16. float32 holds for the KV cache too."),
    ] = "auto"
    quantize: Annotated[
        str, about("none, int8, int4-32, int4-64, int4-128, fp8 (on a GPU) or auto.", alias="--quantization -q")
    ] = "none"
    backend: Annotated[str, about("The kernels, such as cuda, cpu-avx2 or reference; auto is each node's best.")] = (
        "auto"
    )
    model_impl: Annotated[
        Literal["auto", "shardline", "transformers"],
        about("shardline runs its own model families, transformers the eager runner, and auto the first that can."),
    ] = "auto"
    tp: Annotated[Count, about("Ranks in each replica, or in each stage.", alias="--tensor-parallel-size -tp")] = 1
    pp: Annotated[Count, about("Pipeline stages in each replica.", alias="--pipeline-parallel-size -pp")] = 1
    threads: Annotated[Count | None, about("Threads in each rank.", default="the cores, shared out")] = None
    kv_cache_tokens: Annotated[
        Positive | None,
        about(
            "Each replica's KV cache. Sliding layers make it hold more.",
            default="a GPU's free memory; on a CPU half, up to 4 GiB",
        ),
    ] = None
    kv_dtype: Annotated[
        Literal["auto", "int8", "fp8"],
        about("The KV cache's type. auto follows --dtype, and fp8 needs a GPU.", alias="--kv-cache-dtype"),
    ] = "auto"
    max_model_len: Annotated[
        Positive | None, about("The longest prompt plus answer.", default="the model's, or what the cache holds")
    ] = None
    max_running: Annotated[
        Count | None,
        about("Sequences that a replica runs at once.", alias="--max-num-seqs", default="64; 256 on a GPU"),
    ] = None
    step_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=65536)] | None,
        about(
            "The most tokens in one step, and so in a prefill chunk.",
            alias="--max-num-batched-tokens",
            default="512; 4096 on a GPU",
        ),
    ] = None
    prefill_seconds: Annotated[
        Annotated[float, Meta(ge=0, le=3600)],
        about("How long a step may spend on new prompts while streams wait for it. 0 is no limit."),
    ] = 0.4
    speculate: Annotated[
        str,
        about("The drafts: off, ngram (seen text, as auto), self (an int4 copy), mtp (its own head) or a small model."),
    ] = "auto"
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], about("The share of each GPU's memory to fill.")
    ] = 0.9
    enforce_eager: Annotated[bool, about("Capture no CUDA graphs.")] = False
    disable_pdl: Annotated[
        bool, about("On Hopper, let no kernel start before the last has ended (programmatic dependent launch).")
    ] = False
    deterministic: Annotated[
        bool, about("On a GPU, give a request the same bits whatever shares its batch. A CPU always does.")
    ] = False

    @property
    def public_model(self) -> str:
        """Returns the model's name without a URL's password or signature."""
        return without_secrets(self.model)


class DeploymentSettings(ModelSettings, frozen=True, kw_only=True):
    """Holds every setting that each of a server's models may have for itself."""

    tokenizer: Annotated[str | None, about("A folder or hub id with the tokenizer and chat template.")] = None
    chat_template: Annotated[str | None, about("A Jinja file that replaces the model's chat template.")] = None
    calibrate: Annotated[
        str, about("Fits four-bit weights to text: off, auto (which the model writes), or a text or JSONL file.")
    ] = "off"
    adapters: Annotated[
        str | None,
        about("LoRA adapters to start with: NAME=SOURCE, with commas between.", alias="--lora-modules", listed=True),
    ] = None
    served_model_name: Annotated[
        tuple[str, ...],
        about("The model's name in the API. Repeat it for aliases; the first is the main name.", default="MODEL"),
    ] = ()
    generation_config: Annotated[
        Literal["openai", "auto"], about("auto takes sampling defaults from the model's generation_config.json.")
    ] = "openai"
    override_generation_config: Annotated[
        dict[str, Any], about('JSON with sampling defaults of your own, such as {"temperature": 0.6}.')
    ] = field(default_factory=dict)
    default_chat_template_kwargs: Annotated[
        dict[str, Any], about("JSON with variables for the chat template, which a request may override.")
    ] = field(default_factory=dict)
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        about("processed_logprobs are those after temperature and the other sampling fields. A request may choose."),
    ] = "raw_logprobs"
    seed: Annotated[
        int | None, about("Makes the seeds of requests that send none the same from one start to the next.")
    ] = None
    step_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=86400)] | None,
        about(
            "The seconds after which a step counts as hung, however busy its ranks.",
            default="60 on a GPU, 600 on a CPU",
        ),
    ] = None
    replicas: Annotated[
        str,
        about(
            "Copies of the model behind the router. MIN:MAX scales them with the load, and 0:MAX starts on demand.",
            alias="--data-parallel-size -dp",
        ),
    ] = "1"
    prefill_replicas: Annotated[
        Annotated[int, Meta(ge=0, le=4096)], about("Further replicas that only read long prompts, and hand the KV on.")
    ] = 0
    kv_host_gb: Annotated[
        Gigabytes | None,
        about(
            "The host memory in which each replica keeps blocks that its KV cache has evicted.",
            alias="--kv-offloading-size",
            default="a share of free memory on a GPU; 0 on a CPU",
        ),
    ] = None
    kv_store: Annotated[
        str | None,
        about("A folder or s3:// URI for KV blocks, which replicas share and restarts keep.", default="off"),
    ] = None
    kv_store_gb: Annotated[Gigabytes, about("Past this size, the KV store drops its least recently used blocks.")] = (
        16.0
    )
    kv_key_file: Annotated[
        str | None, about("The key that encrypts the KV store: a file or a URI.", default="--key-file")
    ] = None
    scale_down_seconds: Annotated[Seconds, about("How long fewer replicas must have been enough before some go.")] = (
        60.0
    )
    failover_seconds: Annotated[
        Seconds, about("How long a request waits for a replica when none is up. 0 turns failover off.")
    ] = 300.0
    max_queue: Annotated[Annotated[int, Meta(ge=0)], about("Sequences that may wait for each replica.")] = 1024
    routing: Annotated[Literal["prefix", "least-loaded", "round-robin"], about("How a replica is chosen.")] = "prefix"

    @property
    def model_name(self) -> str:
        return next(filter(None, self.served_model_name), self.public_model)

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, [self.model_name, *self.served_model_name])))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.public_model!r})"  # without the keys


class ServeSettings(DeploymentSettings, frozen=True, kw_only=True):
    """Adds the server's own settings. Read a model's settings from `deployments`: here they are the shared ones."""

    models: tuple[DeploymentSettings, ...] = ()  # if empty, `model` is the only one
    calibration_cache: Annotated[
        str | None,
        about(
            "Where calibrated weights are kept: a folder that all nodes share, or an s3:// URI.",
            default="shardline/calibrated in XDG_CACHE_HOME",
        ),
    ] = None
    calibration_cache_gb: Annotated[
        Gigabytes, about("Past this size, that folder drops its least recently used models.")
    ] = 64.0
    start_cache: Annotated[
        str | None,
        about(
            "The folder in which each node keeps packed weights, configs and tokenizers for the next start.",
            default="SHARDLINE_START_CACHE, or shardline/start in XDG_CACHE_HOME",
        ),
    ] = None
    start_cache_gb: Annotated[
        Gigabytes,
        about("Past this size, the start cache drops its least recently used files. 0 turns it off."),
    ] = 32.0
    strict_requests: Annotated[
        bool, about("Refuse unknown fields and schema keywords that cannot be enforced, and take seed -1 as a seed.")
    ] = False
    omit_event_ids: Annotated[
        bool, about("Give streamed events no ids, for clients that read every line as data. Streams cannot be resumed.")
    ] = False
    host: Annotated[str, about("The address to listen on.")] = "127.0.0.1"
    port: Annotated[Port, about("0 picks a free one.")] = 8000
    routers: Annotated[
        Annotated[int, Meta(ge=1, le=256)],
        about("Router processes. They share the port, and with --host 0.0.0.0 spread over the cluster's nodes."),
    ] = 1
    grpc_port: Annotated[Port | None, about("Serve Triton's gRPC interface here too.", default="off")] = None
    trainer_routes: Annotated[
        bool, about("Serve the routes that TRL and prime-rl call on vLLM, on a port of their own. They take no key.")
    ] = False
    trainer_host: Annotated[str, about("The address that the trainer routes listen on.")] = "127.0.0.1"
    trainer_port: Annotated[Port, about("The port of the trainer routes. 0 picks a free one.")] = 8001
    ssl_certfile: Annotated[str | None, about("A PEM certificate chain, which turns on TLS for HTTP and gRPC.")] = None
    ssl_keyfile: Annotated[str | None, about("Its private key.", default="in the certificate's file")] = None
    allowed_origins: Annotated[
        str | None,
        about("The web origins that may call the API, with commas between, or *.", default="none", listed=True),
    ] = None
    allowed_media_domains: Annotated[
        str | None,
        about(
            "The hosts from which image URLs may be fetched, with commas between. *.example.com names its subdomains.",
            default="none",
            listed=True,
        ),
    ] = None
    log_format: Annotated[Literal["text", "json"], about("json writes one object on each line.")] = "text"
    log_requests: Annotated[Literal["all", "failed", "none"], about("Which requests get a line in the log.")] = "all"
    shutdown_seconds: Annotated[
        Seconds, about("How long open requests may take to end after SIGTERM.", alias="--shutdown-timeout")
    ] = 120.0
    ray_address: Annotated[str | None, about("A Ray cluster to join: HOST:PORT or auto.", default="embedded")] = None
    api_key: Annotated[str | None, about("The Bearer token for inference.", env="SHARDLINE_API_KEY")] = None
    api_keys_file: Annotated[
        str | None, about("A YAML file of named API keys with their limits. It is read again when it changes.")
    ] = None
    admin_key: Annotated[
        str | None, about("The Bearer token for /admin.", env="SHARDLINE_ADMIN_KEY", default="generated")
    ] = None
    admin_paths: Annotated[
        str | None,
        about(
            "The only folders and URIs that /admin may read and write, with commas between.", default="any", listed=True
        ),
    ] = None
    allow_anonymous: Annotated[bool, about("Allow listening beyond loopback with no API key.")] = False
    state_dir: Annotated[
        str | None, about("Where stored responses, files and batches are kept.", default="shardline in XDG_STATE_HOME")
    ] = None
    detach: Annotated[bool, about("Leave it running on the Ray cluster, and return once it serves.")] = False
    name: Annotated[str, about("The detached service's name.")] = DEFAULT_SERVICE
    replace: Annotated[bool, about("If that service runs with other settings, change it to these.")] = False
    wait_for_nodes: Annotated[
        Seconds, about("The seconds that a Ray cluster gets to add the first replicas' GPUs or CPUs.")
    ] = 10.0
    skip_faulty_nodes: Annotated[
        bool, about("Start without the nodes that have another Shardline, or cannot read the model.")
    ] = False

    @property
    def deployments(self) -> tuple["ServeSettings", ...]:
        """Lists the models to start with, each as the settings of a server that has only that model."""
        return tuple(replace(self, models=(), **asdict(each)) for each in self.models) or (self,)


DEPLOYMENT_FIELDS = DeploymentSettings.__struct_fields__
