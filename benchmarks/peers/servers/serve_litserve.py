import litserve
import usual


class Api(litserve.LitAPI):
    def setup(self, device):
        self.network = usual.Network()

    def decode_request(self, request):
        return usual.crops(request["image"].file.read())

    def batch(self, inputs):
        return inputs

    def predict(self, batch):
        # LitServe hands over a list only where batches may be larger than one.
        return self.network.top_five(batch) if usual.MAX_BATCH > 1 else self.network.top_five([batch])[0]


if __name__ == "__main__":
    api = Api(max_batch_size=usual.MAX_BATCH, batch_timeout=usual.WAIT_MS / 1000, api_path="/inference")
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=usual.INSTANCES, timeout=120)
    server.run("127.0.0.1", usual.PORT, num_api_servers=1, log_level="error", generate_client_file=False)
