"""An inference server, which knows nothing of FreeRide. It prints its port, and answers each GET from the GPU."""

import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer

LAYERS, WIDTH, ROWS = 8, 2048, 512


def serve(predict: Callable[[], float]) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            answer = predict().hex().encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    predict()  # the first call loads the kernels
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        os.write(1, f"port {server.server_port}\n".encode())
        server.serve_forever()


def main() -> None:
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)))
    inputs = torch.randn(ROWS, WIDTH, device="cuda")
    serve(lambda: model(inputs).square().mean().item())


if __name__ == "__main__":
    main()
