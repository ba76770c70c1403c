"""A mock of vLLM's server on the loopback interface. TRL's own client talks to it, but sends its weights in no NCCL."""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from .rollouts import drawn_completion

_ANSWERS = {
    "/health": {},
    "/v1/models": {"data": [{"id": "mock"}]},
    "/server_info": {
        "vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}
    },
    "/reset_prefix_cache": {"success": True},
    "/reset_encoder_cache": {},
}


class _Handler(BaseHTTPRequestHandler):
    def _answer(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _choice(self, prompt, number):
        tokens = drawn_completion(prompt, number, len(self.server.weights))
        logprobs = {"tokens": [f"token_id:{token}" for token in tokens], "top_logprobs": [None] * len(tokens)}
        logprobs["token_logprobs"] = [-4 - token / 60 for token in tokens]
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}

    def do_GET(self):
        self._answer(_ANSWERS[self.path.split("?")[0]])

    def do_POST(self):
        if self.path != "/v1/completions":
            return self.do_GET()
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(asked["prompt"])
        self._answer(
            {"choices": [self._choice(each, number) for each in asked["prompt"] for number in range(asked["n"])]}
        )

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """The server has its `url`, the `prompts` of each request, and the `weights` of each update."""
    from trl.generation.vllm_client import VLLMClient

    def update(client, metadata, named):
        server.weights.append({name: x.detach().clone() for name, x in named})

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, ExitStack() as stack:
        server.url, server.prompts, server.weights = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        for file in "generation.vllm_client", "generation.vllm_generation", "trainer.distillation_trainer":
            stack.enter_context(
                mock.patch(f"trl.{file}.is_vllm_available", lambda min_version=None: min_version is None)
            )
        stack.enter_context(mock.patch.multiple(VLLMClient, init_communicator=mock.Mock(), update_named_params=update))
        yield server
