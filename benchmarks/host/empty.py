"""A gRPC server that prints its address, and answers every `Classify` with the same five classes."""

import grpc
import uvloop

from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos import classifier_pb2_grpc

ANSWER = pb.ClassifyResponse(results=[pb.Result(model="empty:1", top=[pb.Prediction(label="tabby")] * 5)])


class Empty(classifier_pb2_grpc.ClassifierServicer):
    async def Classify(self, request, context):
        return ANSWER


async def serve():
    server = grpc.aio.server()
    classifier_pb2_grpc.add_ClassifierServicer_to_server(Empty(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve())
