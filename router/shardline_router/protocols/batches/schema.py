"""Declares OpenAI's file and batch objects, and the bodies that make them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from shardline_core.body import Shape

DAY = 86400
KEEP_SECONDS = 30 * DAY
Status = Literal["validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"]
Endpoint = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank", "/v1/score"
]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class Expiry(Shape, frozen=True, kw_only=True):
    """Says how long a file is kept."""

    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=3600, le=KEEP_SECONDS)] = KEEP_SECONDS


class UploadFields(Shape, frozen=True, kw_only=True):
    """Holds the fields of an upload's form, apart from the file."""

    purpose: Literal["batch"]
    expires_after: Expiry = Expiry()


class BatchBody(Shape, frozen=True, kw_only=True):
    """Asks for the lines of an uploaded file to be run."""

    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry = Expiry()


class File(Struct, kw_only=True):
    """Describes an upload, or a batch's results."""

    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(Struct):
    cached_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class BatchUsage(Struct):
    input_tokens: int = 0
    input_tokens_details: InputDetails = field(default_factory=InputDetails)
    output_tokens: int = 0
    output_tokens_details: OutputDetails = field(default_factory=OutputDetails)
    total_tokens: int = 0

    def add(self, usage: dict[str, Any]) -> None:
        """Adds a reply's usage, under the names of a chat or of a response."""
        inputs, outputs = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        self.input_tokens += usage[f"{inputs}_tokens"]
        self.output_tokens += usage.get(f"{outputs}_tokens", 0)
        self.total_tokens = self.input_tokens + self.output_tokens
        self.input_tokens_details.cached_tokens += usage.get(f"{inputs}_tokens_details", {}).get("cached_tokens", 0)
        reasoning = usage.get(f"{outputs}_tokens_details", {}).get("reasoning_tokens", 0)
        self.output_tokens_details.reasoning_tokens += reasoning


class Batch(Struct, kw_only=True):
    """Describes a job. Each status has a field for the time at which it began."""

    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str
    input_file_id: str
    completion_window: str
    status: Status = "validating"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: dict[str, Any] | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    usage: BatchUsage = field(default_factory=BatchUsage)
    metadata: dict[str, str] | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("validating", "in_progress", "cancelling")
