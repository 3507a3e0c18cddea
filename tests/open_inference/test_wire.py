"""Requests that tritonclient never sends, built from its generated messages."""

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from cnnreg.protos import open_inference_pb2
from tests.open_inference.support import FILES, centre_crop, expected


@pytest.fixture(scope="module")
def stub(triton_server):
    with grpc.insecure_channel(triton_server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def infer(stub, name, datatype, shape, raw=None, model="tiny", **contents):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    raw = [] if raw is None else [raw]
    return stub.ModelInfer(
        service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw)
    )


def test_our_fields_are_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_number[field.number]
            assert (field.name, field.type, field.is_repeated) == (twin.name, twin.type, twin.is_repeated)
            if field.message_type:
                compare(field.message_type, twin.message_type)

    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for method in open_inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
        compare(method.input_type, theirs[method.name].input_type)
        compare(method.output_type, theirs[method.name].output_type)
    assert open_inference_pb2.DataType.items() == model_config_pb2.DataType.items()


def test_typed_contents_get_raw_answers(stub):
    levels = centre_crop(FILES[0]).ravel().tolist()
    for response in (
        infer(stub, "image", "BYTES", [1], bytes_contents=FILES[:1]),
        infer(stub, "pixels", "UINT8", [1, 32, 32, 3], uint_contents=levels),
    ):
        assert_allclose(
            np.frombuffer(response.raw_output_contents[0], "<f4"), expected(FILES[:1])[0], atol=1e-5
        )
    values = np.linspace(0, 1, 192, dtype="<f4")
    typed = infer(stub, "data", "FP32", [1, 3, 8, 8], model="free", fp32_contents=values.tolist())
    assert typed == infer(stub, "data", "FP32", [1, 3, 8, 8], values.tobytes(), model="free")


@pytest.mark.parametrize(
    ("arguments", "contents", "message"),
    [
        (("image", "BYTES", [1], FILES[0]), {}, "uint32 length"),
        (("image", "BYTES", [2]), {"bytes_contents": FILES[:1]}, "not the 2 BYTES elements"),
        (("image", "BYTES", [1]), {"bytes_contents": FILES[:2]}, "not the 1 BYTES elements"),
        (("image", "BYTES", [2**62, 2**62], b""), {}, "1 to 1024 images"),
        (("image", "STRING", [1], b""), {}, "one of BYTES"),
        (("pixels", "UINT8", [2**40, 32, 32, 3], b"x"), {}, "elements of its shape"),
        (("pixels", "UINT8", [-1, 32, 32, 3], bytes(3072)), {}, "none of them empty"),
        (("pixels", "UINT8", [1, 32, 32, 3]), {"uint_contents": [256] * 3072}, "above 255"),
        (("pixels", "UINT8", [1, 32, 32, 3]), {"int_contents": [1] * 3072}, "elements of its shape"),
    ],
)
def test_malformed_tensors(stub, arguments, contents, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        infer(stub, *arguments, **contents)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@given(
    model=st.sampled_from(["tiny", "any-size", "named-pixels", "named-image"]),
    name=st.sampled_from(["image", "pixels", "data"]),
    datatype=st.sampled_from([("BYTES", 4), ("UINT8", 1), ("FP16", 2), ("FP32", 4), ("BOOL", 1)]),
    shape=st.lists(st.sampled_from([1, 3, 8, 32]), max_size=4),
)
def test_any_tensor_is_answered_or_refused(stub, model, name, datatype, shape):
    try:
        infer(stub, name, datatype[0], shape, bytes(int(np.prod(shape)) * datatype[1]), model)
        status = grpc.StatusCode.OK
    except grpc.RpcError as error:
        status = error.code()
    assert status in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
