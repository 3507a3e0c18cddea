"""Records to and from the messages of `cnnreg.v1`, whose fields have the same names."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from msgspec.structs import asdict

from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import Box, BoxRecord, Embedding, Prediction, Record, ScoreMap, Status


def unpack[Struct: msgspec.Struct](kind: type[Struct], message: Message, **others: object) -> Struct:
    fields = {name: _plain(getattr(message, name)) for name in kind.__struct_fields__ if name not in others}
    return kind(**fields, **others)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def pack_record(record: Record) -> pb.Result:
    return pb.Result(
        model=record.model,
        tta=record.tta,
        views=record.views,
        top=msgspec.to_builtins(record.top),
        error=record.error or "",
        untrained=record.untrained is True,
        unfamiliar=record.unfamiliar is True,
    )


def unpack_record(source: str, result: pb.Result) -> Record:
    top = [Prediction(each.index, each.label, each.probability) for each in result.top]
    flags = result.untrained or msgspec.UNSET, result.unfamiliar or msgspec.UNSET
    return Record(source, result.model, result.tta, result.views, top, result.error or None, *flags)


def pack_embedding(record: Embedding) -> pb.EmbedResult:
    return pb.EmbedResult(
        model=record.model,
        tta=record.tta,
        views=record.views,
        features=() if record.features is None else record.features.tolist(),
        error=record.error or "",
        untrained=record.untrained is True,
    )


def unpack_embedding(source: str, result: pb.EmbedResult) -> Embedding:
    features = None if result.error else np.array(result.features, np.float32)
    untrained = result.untrained or msgspec.UNSET
    return Embedding(
        source, result.model, result.tta, result.views, features, result.error or None, untrained
    )


def pack_box_record(record: BoxRecord) -> pb.LocateResult:
    return pb.LocateResult(
        model=record.model,
        tta=record.tta,
        views=record.views,
        boxes=[pb.Box(**asdict(box)) for box in record.boxes],
        error=record.error or "",
        untrained=record.untrained is True,
    )


def unpack_box_record(source: str, result: pb.LocateResult) -> BoxRecord:
    boxes = [unpack(Box, each, box=tuple(each.box)) for each in result.boxes]
    untrained = result.untrained or msgspec.UNSET
    return BoxRecord(source, result.model, result.tta, result.views, boxes, result.error or None, untrained)


def pack_score_map(score_map: ScoreMap) -> pb.ScoreMapResponse:
    _, rows, columns = score_map.logits.shape
    fields: dict[str, Any] = asdict(score_map) | {"logits": score_map.logits.astype("<f4").tobytes()}
    return pb.ScoreMapResponse(**fields, rows=rows, columns=columns)


def unpack_score_map(response: pb.ScoreMapResponse) -> ScoreMap:
    logits = np.frombuffer(response.logits, "<f4").reshape(-1, response.rows, response.columns)
    return unpack(ScoreMap, response, logits=logits)


def pack_status(status: Status) -> pb.StatusResponse:
    return pb.StatusResponse(**msgspec.to_builtins(status))


def unpack_status(response: pb.StatusResponse) -> Status:
    fields = MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return msgspec.convert(fields, Status, strict=False)  # 64-bit integers come as text
