"""Reads and writes KServe's protobuf messages. It needs the grpc extra."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Struct
from tritonclient.grpc import service_pb2

from shardline_core.errors import invalid, quote
from shardline_core.served import ALIASES
from shardline_router.limits import MAX_CONTAINERS
from shardline_router.protocols.kserve.model import VERSION
from shardline_router.protocols.kserve.replies import MAX_ID_CHARACTERS, Call
from shardline_router.protocols.kserve.tensors import MAX_TENSORS, Tensor, bad_input, check_elements, read_tensor

Message = Any  # the generated classes have no types

_FIXED_SIZES, _DELIMITED = {1: 8, 5: 4}, 2  # wire types
_PACKED_BYTES = 16  # that much of a list of numbers counts as one field
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class StreamEnvelope(Struct):
    """Wraps the responses to one request of a stream, even if the request is too broken to run."""

    id: str = ""
    model: str = ""
    empty_final: bool = False

    def wrap(self, inner: Message, final: bool, error: str = "") -> bytes:
        inner.parameters["triton_final_response"].bool_param = final
        return bytes(
            service_pb2.ModelStreamInferResponse(error_message=error, infer_response=inner).SerializeToString()
        )

    def last(self, error: str = "") -> bytes:
        return self.wrap(response({"id": self.id, "model_name": self.model, "model_version": VERSION}, []), True, error)


def parse(kind: str, data: bytes) -> Message:
    message = getattr(service_pb2, kind)
    try:
        if len(data) > 2 * MAX_CONTAINERS:  # a field takes two bytes at least
            _count_fields(memoryview(data), message.DESCRIPTOR, 0)
        return message.FromString(data)
    except (DecodeError, IndexError):
        raise invalid(None, f"The message is not a valid {kind}.") from None


def read_call(data: bytes, envelope: StreamEnvelope) -> Call | None:
    """Reads a request and fills in its envelope. Returns None for TensorRT-LLM's signal to stop a request."""
    message = parse("ModelInferRequest", data)
    envelope.id, envelope.model = message.id[:MAX_ID_CHARACTERS], message.model_name[:MAX_ID_CHARACTERS]
    envelope.empty_final = message.parameters["triton_enable_empty_final_response"].bool_param
    for name, count in ("inputs", len(message.inputs)), ("outputs", len(message.outputs)):
        if count > MAX_TENSORS:
            raise invalid(name, f"The request has {count} {name}; the limit is {MAX_TENSORS}.")
    tensors = _read_tensors(message)
    if any(tensor.name == "stop" and tensor.datatype == "BOOL" and any(tensor.data) for tensor in tensors):
        return None
    parameters = {
        name: getattr(value, kind)
        for name, value in message.parameters.items()
        if (kind := value.WhichOneof("parameter_choice"))
    }
    outputs = tuple(output.name for output in message.outputs)
    return Call.of_tensors(message.model_name or ALIASES[0], message.id, tensors, parameters, outputs)


def response(heading: Mapping[str, str], tensors: list[Tensor]) -> Message:
    return service_pb2.ModelInferResponse(
        **heading,
        outputs=[{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors],
        raw_output_contents=[each.raw() for each in tensors],
    )


def _count_fields(data: memoryview, descriptor: Any, count: int) -> int:
    """Refuses a message with too many fields, since building them would take a gigabyte and hold the GIL."""
    at = 0
    while at < len(data):
        count += 1
        tag, at = _varint(data, at)
        if tag & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[tag & 7]
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            if (field := descriptor.fields_by_number.get(tag >> 3 & 0xFFFF)) and field.message_type:
                count = _count_fields(data[at : at + size], field.message_type, count)
            elif field and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                count += size // _PACKED_BYTES
            at += size
        elif tag & 7:
            raise DecodeError
        else:
            _, at = _varint(data, at)
        if count > MAX_CONTAINERS:
            raise invalid(None, f"The message has more fields than the limit of {MAX_CONTAINERS}.")
    return count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (data[at + i] & 0x7F) << 7 * i
        if data[at + i] < 0x80:
            return value, at + i + 1
    raise DecodeError


def _read_tensors(message: Message) -> list[Tensor]:
    """Reads the inputs. The raw contents are those of every input, or of those that have no typed contents."""
    typed = [each.contents.ListFields() for each in message.inputs]
    count = len(message.raw_input_contents)
    if count > len(typed):
        raise invalid("raw_input_contents", f"There are {count} raw_input_contents, for {len(typed)} inputs.")
    raws, tensors = iter(message.raw_input_contents), []
    for each, filled in zip(message.inputs, typed, strict=True):
        contents = next(raws, None) if count == len(typed) or (count and not filled) else ()
        if contents is None:
            raise bad_input(each.name, f"has no contents: there are only {count} raw_input_contents")
        for field, values in filled:
            if contents:
                raise bad_input(each.name, "has both raw and typed contents")
            if field.name != (proper := _CONTENTS.get(each.datatype, "raw_input_contents")):
                raise bad_input(each.name, f"has {field.name}, and the datatype {quote(each.datatype)} takes {proper}")
            contents = values
        tensors.append(read_tensor(each.name, each.datatype, each.shape, contents))
        check_elements(tensors)
    return tensors
