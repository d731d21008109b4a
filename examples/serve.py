"""Serves one loaded model from several threads.

ROWFORGE_MODEL=ranker.rowforge flask --app examples/serve.py run
curl localhost:5000/score --json '{"request": {"user": "007"}, "candidates": [{"item": "a"}, {"item": "b"}]}'
"""

import os

from flask import Flask, request

from rowforge.core.errors import BadInput
from rowforge.tools.score import Scorer

MOST_CANDIDATES = 100_000


def create_app(path: str | None = None) -> Flask:
    app, scorer = Flask(__name__), Scorer(path or os.environ["ROWFORGE_MODEL"])
    app.config["MAX_CONTENT_LENGTH"] = 16 << 20

    @app.post("/score")
    def score() -> dict[str, list[float]]:
        match request.get_json():
            case {"request": dict(shared), "candidates": list(own)} if all(isinstance(row, dict) for row in own):
                if len(own) > MOST_CANDIDATES:
                    raise BadInput(f"Send at most {MOST_CANDIDATES} candidates.")
                try:
                    data = {
                        name: [row[name] if name in row else shared[name] for row in own] for name in scorer.columns
                    }
                except KeyError as error:
                    raise BadInput(f"{error} is in neither the request nor every candidate.") from None
                return {"scores": scorer(data).tolist()}
        raise BadInput('Send {"request": {...}, "candidates": [{...}, ...]}.')

    @app.errorhandler(BadInput)
    def refuse(error: BadInput) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400

    return app
