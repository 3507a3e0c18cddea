import sys

import mosec
import usual


class Preprocess(mosec.Worker):
    def deserialize(self, data):
        return data

    def forward(self, data):
        return usual.crops(data)


class Infer(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.network = usual.Network()

    def forward(self, data):
        # Mosec hands over a list only where batches may be larger than one.
        return self.network.top_five(data) if usual.MAX_BATCH > 1 else self.network.top_five([data])[0]


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", str(usual.PORT), "--timeout", "120000"]
    server = mosec.Server()
    server.append_worker(Preprocess, num=usual.CORES)
    server.append_worker(
        Infer, num=usual.INSTANCES, max_batch_size=usual.MAX_BATCH, max_wait_time=usual.WAIT_MS
    )
    server.run()
