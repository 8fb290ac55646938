"""Serves a sentence-transformers model as /v1/embeddings, and prints its port. It truncates silently, as many do."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import BertModel, BertTokenizer

torch.set_num_threads(1)
tokenizer, model = BertTokenizer.from_pretrained(sys.argv[1]), BertModel.from_pretrained(sys.argv[1])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        with torch.inference_mode():
            tokens = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"embedding": tokens[0].mean(0).tolist()}]}).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
