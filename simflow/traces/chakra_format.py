"""The messages of a Chakra `.et` file: one of metadata, and then one for each node."""

from enum import IntEnum
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from simflow.names import Collective

EXACT_TIME = "duration_us"
"""simflow's own attribute, since the format's `duration_micros` is a whole number."""
RING = "ring"
"""Ours too: the group around which a send and a receive shift data, as one call of the library."""
COMM_TYPES = {
    0: Collective.ALLREDUCE,
    1: Collective.REDUCE,
    2: Collective.ALLGATHER,
    5: Collective.BROADCAST,
    6: Collective.ALLTOALL,
    7: Collective.REDUCESCATTER,
    8: Collective.REDUCESCATTER,
    9: Collective.ALLREDUCE,
}
"""3 and 4 are gather and scatter, and 9 is a barrier."""

_SCALARS = (
    "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64 "
    "bool string"
)
# Only the fields that simflow uses. A star marks a repeated one.
_MESSAGES = {
    "Attribute": {1: "name string"}
    | {3 + 2 * index: f"{kind}_val {kind}" for index, kind in enumerate(_SCALARS.split())},
    "Inputs": {1: "values string"},
    "Metadata": {1: "version string", 2: "attr *Attribute"},
    "Node": {
        1: "id uint64",
        2: "name string",
        3: "type int32",
        5: "data_deps *uint64",
        7: "duration_micros uint64",
        8: "inputs Inputs",
        10: "attr *Attribute",
    },
}


class NodeType(IntEnum):
    METADATA = 1
    LOAD = 2
    STORE = 3
    COMPUTE = 4
    SEND = 5
    RECEIVE = 6
    COLLECTIVE = 7


@cache
def message_types() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Attribute":
            message.oneof_decl.add(name="value")
        for number, text in fields.items():
            field_name, kind = text.replace("*", "").split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "*" in text else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if field_name.endswith("_val"):
                field.oneof_index = 0
    return message_factory.GetMessages([file])


def attributes(message: Any) -> dict[str, Any]:
    return {
        each.name: getattr(each, kind)
        for each in message.attr
        if (kind := each.WhichOneof("value"))
    }
