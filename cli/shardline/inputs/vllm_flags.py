"""Says what becomes of each of vLLM's flags that `serve` lacks: it is needless here, or it cannot be served."""

import re
from collections import defaultdict
from typing import NamedTuple

import click

from shardline_core.errors import shorten

_ALWAYS = "Shardline always does this"
_TEMPLATE = "the chat template decides this"
_CHECKPOINT = "the checkpoint decides this"
_TUNING = "Shardline has no such setting, and no answer depends on it"
_DEFAULT = "that is what happens by default"
_ANY = ".*"
_OVER_A_STEP = r"(6[6-9]|[7-9]\d|[1-9]\d{2,})(\d{3}|(\.\d+)?k)|(?-i:65K)|[1-9][\d.]*m"  # from 66,000 up


class Rule(NamedTuple):
    """Covers flags that are needless if their value matches, and otherwise are refused with `advice`."""

    names: str
    values: str = ""
    reason: str = _DEFAULT
    advice: str = ""


_SWITCH_RULES = (
    Rule("enable-prefix-caching enable-chunked-prefill enable-lora enable-sleep-mode", _ANY, _ALWAYS),
    Rule("enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking", _ANY, _ALWAYS),
    Rule("enable-auto-tool-choice enable-reasoning", _ANY, _ALWAYS),
    Rule("exclude-tools-when-tool-choice-none", _ANY, "a chat completion always does this"),
    Rule("calculate-kv-scales", _ANY, "each token of an 8-bit KV cache always has its own scales"),
    Rule("trust-remote-code", _ANY, "no model's code is ever run"),
    Rule("language-model-only", _ANY, "a model that has a vision tower always takes images"),
    Rule("enable-log-requests disable-log-requests disable-uvicorn-access-log", _ANY, "--log-requests decides this"),
    Rule(
        "async-scheduling enable-expert-parallel ep enable-eplb enable-dbo disable-custom-all-reduce numa-bind "
        "disable-cascade-attn disable-hybrid-kv-cache-manager enable-flashinfer-autotune fully-sharded-loras "
        "disable-log-stats use-tqdm-on-load disable-fastapi-docs disable-frontend-multiprocessing log-error-stack "
        "enable-mfu-metrics enable-cumem-allocator use-v2-block-manager skip-mm-profiling "
        "disable-mm-preprocessor-cache enable-scale-out",
        _ANY,
        _TUNING,
    ),
    Rule("no-enable-prefix-caching", advice="The cache is always on. Requests with different cache_salts share none"),
    Rule("return-tokens-as-token-ids", advice="Send return_tokens_as_token_ids in each request"),
    Rule("enable-force-include-usage", advice="Send stream_options.include_usage in each request"),
    Rule("headless", advice="Join the nodes with `ray start`, and pass --ray-address"),
    Rule("grpc", advice="--grpc-port serves Triton's gRPC interface, and not vLLM's"),
    Rule(
        "skip-tokenizer-init enable-prompt-embeds enable-mm-embeds disable-sliding-window allow-credentials "
        "enable-ssl-refresh enable-log-outputs trust-request-chat-template tokens-only"
    ),
)
_VALUE_RULES = (
    # These are Shardline's flags too, and any other value goes to their own parsers.
    Rule("quantization q", r"none|(auto_)?(awq|gptq)(_marlin)?|marlin|moe_wna16|compressed.tensors|gguf", _CHECKPOINT),
    Rule("load-format", "hf|mistral|fastsafetensors|instanttensor|runai_streamer", _CHECKPOINT),
    Rule("max-model-len", "auto|-1"),
    Rule("kv-cache-dtype", "bfloat16|float16", "--dtype decides this"),
    Rule("generation-config model-impl", "vllm"),
    Rule("max-num-batched-tokens", _OVER_A_STEP, "a step has at most 65,536 tokens, so the default holds"),
    # These are vLLM's alone.
    Rule("tool-call-parser reasoning-parser chat-template-content-format", _ANY, _TEMPLATE),
    Rule("tokenizer-mode config-format lora-dtype lora-target-modules ignore-patterns", _ANY, _CHECKPOINT),
    Rule("max-loras max-lora-rank max-cpu-loras", _ANY, "adapters of any rank are loaded as they are needed"),
    Rule("scheduling-policy", _ANY, "`priority` is always served"),
    Rule("limit-mm-per-prompt", _ANY, "the limits on a request's images are fixed"),
    Rule("distributed-executor-backend data-parallel-backend dpb", "mp|uni|ray", "--ray-address joins a Ray cluster"),
    Rule(
        "block-size swap-space preemption-mode compilation-config cc optimization-level O performance-mode "
        "cudagraph-capture-sizes cuda-graph-sizes max-cudagraph-capture-size max-seq-len-to-capture stream-interval "
        "attention-backend attention-config ac moe-backend linear-backend kernel-config all2all-backend eplb-config "
        "guided-decoding-backend structured-outputs-config prefix-caching-hash-algo long-prefill-token-threshold "
        "num-scheduler-steps max-parallel-loading-workers safetensors-load-strategy api-server-count asc code-revision "
        "distributed-timeout-seconds uvicorn-log-level log-level max-log-len disable-access-log-for-endpoints "
        "sse-keep-alive-interval mm-processor-cache-gb mm-processor-cache-type mm-encoder-tp-mode",
        _ANY,
        _TUNING,
    ),
    Rule("decode-context-parallel-size dcp prefill-context-parallel-size pcp", "1"),
    Rule("nnodes n", "1", advice="Join the nodes with `ray start`, and pass --ray-address"),
    Rule("kv-offloading-backend", "native", advice="--kv-store keeps blocks in a folder or on S3"),
    Rule("kv-transfer-config", advice="Use --prefill-replicas to split prefill from decode, or --kv-store to share KV"),
    Rule("cpu-offload-gb", r"0(\.0)?", advice="Make the model fit with --quantize, --tp or --pp"),
    Rule("pooler-config override-pooler-config", advice="Pooling is read from the model's sentence-transformers files"),
    Rule("max-logprobs", r"1?\d|20", "a request may ask for 20", "A request may ask for at most 20"),
    Rule("weight-transfer-config", advice="--trainer-routes serves the routes that trainers call"),
    Rule("response-role", "assistant"),
    Rule("allowed-methods allowed-headers", r'\[\s*"\*"\s*\]', advice="Only --allowed-origins can be set"),
    Rule("ssl-cert-reqs", "0", advice="For client certificates, put a proxy in front"),
    Rule("ssl-ca-certs", advice="For client certificates, put a proxy in front. A chain goes in --ssl-certfile"),
    Rule("kv-cache-memory-bytes num-gpu-blocks-override", advice="Give the cache's size with --kv-cache-tokens"),
    Rule("rope-scaling rope-theta", advice="Put it in --hf-overrides"),
    Rule("tokenizer-revision", advice="--revision applies to the model's own tokenizer"),
    Rule("allowed-local-media-path", advice="A file path is never read. Send images as data: URLs"),
    Rule("hf-token", advice="Set HF_TOKEN"),
    Rule("model-loader-extra-config", advice="Give a tensorizer file as MODEL, and its key with --key-file"),
    Rule("speculative-config sc", advice="--speculate chooses where drafts come from"),
)
_RULES = {
    f"-{name}" if len(name) <= 3 else f"--{name}": rule
    for rule in (*_SWITCH_RULES, *_VALUE_RULES)
    for name in rule.names.split()
}
SWITCHES = frozenset(flag for flag, rule in _RULES.items() if rule in _SWITCH_RULES)


class VllmFlags:
    """Collects the flags that need a notice, and those that cannot be served, so that all are reported at once."""

    def __init__(self, own: list[click.Parameter]) -> None:
        self._own = {name for param in own for name in param.opts}
        self._switches = SWITCHES | {name for param in own if getattr(param, "is_flag", False) for name in param.opts}
        self._needless: dict[str, dict[str, None]] = defaultdict(dict)  # by reason
        self.problems: list[str] = []

    @property
    def notices(self) -> list[str]:
        return [f"Ignoring {', '.join(flags)}: {reason}" for reason, flags in self._needless.items()]

    def takes_value(self, flag: str) -> bool:
        return flag in _RULES and flag not in SWITCHES

    def settles(self, flag: str, value: str = "", place: str = "") -> bool:
        """Records a flag of vLLM's, and returns False for any other, which is the command's to read or refuse."""
        if not (rule := _RULES.get(flag)):
            if (turned_off := flag.replace("--no-", "--", 1)) == flag or turned_off not in self._switches:
                return False
            reason = _RULES.get(turned_off, Rule(flag)).reason
            rule = Rule(flag, _ANY, "it cannot be turned off" if reason == _ALWAYS else reason)
        shown = flag if rule.values in ("", _ANY) else f"{flag} {shorten(value)}"
        if rule.values and re.fullmatch(rule.values, value, re.IGNORECASE | re.DOTALL):
            self._needless[rule.reason][shown] = None
        elif flag in self._own:
            return False
        else:
            self.problems.append(f"{place}{shown} is not supported. {rule.advice or 'Leave it out'}.")
        return True


def vllm_flags(context: click.Context) -> VllmFlags:
    """Returns the record that a command's arguments and its config file share."""
    flags: VllmFlags = context.meta.setdefault(__name__, VllmFlags(context.command.params))
    return flags
