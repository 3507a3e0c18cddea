import numpy as np
import usual
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def instance():
    network = usual.Network()

    @batch
    def infer(image):
        return {"top": np.array(network.top_five([usual.crops(file) for file in image[:, 0]]), np.int32)}

    return infer


config = TritonConfig(grpc_address="127.0.0.1", grpc_port=usual.PORT, allow_http=False, allow_metrics=False)
with Triton(config=config) as triton:
    triton.bind(
        model_name="model",
        infer_func=[instance() for _ in range(usual.INSTANCES)],
        inputs=[Tensor(name="image", dtype=object, shape=(1,))],
        outputs=[Tensor(name="top", dtype=np.int32, shape=(5,))],
        config=ModelConfig(
            max_batch_size=usual.MAX_BATCH,
            batcher=DynamicBatcher(max_queue_delay_microseconds=1000 * usual.WAIT_MS),
        ),
    )
    triton.serve()
