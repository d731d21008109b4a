import http.client
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge


def test_several_threads_get_their_own_scores(tmp_path):
    serving = pytest.importorskip("werkzeug.serving")
    model = Lambda(
        lambda m, u, i: m.top(torch.cat([m.table(u), m.table(i)], 1)), table=nn.Embedding(9, 8), top=nn.Linear(16, 1)
    )
    features = {"inputs": [{"kind": "id", "column": "user"}, {"kind": "id", "column": "item"}]}
    rowforge.compile(model, (torch.full((5,), 2), torch.arange(5)), shared=[0]).save(tmp_path / "model", features)
    app = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"))["create_app"](tmp_path / "model")
    server = serving.make_server("127.0.0.1", 0, app, threaded=True)

    def post(user, items):
        body = json.dumps({"request": {"user": user}, "candidates": items})
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/score", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    threading.Thread(target=server.serve_forever).start()
    try:
        with ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(lambda n: post(n % 9, [{"item": k % 9} for k in range(n)]), range(40)))
        refusals = [post(0, [{"item": 1}, {"item": 9}]), post(0, [{}]), post(0, [3])]
    finally:
        server.shutdown()
    for n, (status, answer) in enumerate(answers):
        assert status == 200
        torch.testing.assert_close(
            torch.tensor(answer["scores"]), model(torch.full((n,), n % 9), torch.arange(n) % 9)[:, 0]
        )
    assert [status for status, _ in refusals] == [400] * 3 and "row 2, column `item`" in refusals[0][1]["error"]
