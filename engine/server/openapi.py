"""Adding request bodies and API keys to the OpenAPI document, since FastAPI handles neither here."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from engine.server.routes import MODEL_ROUTES

_MODE: JsonSchemaMode = "validation"


def describe_requests(app: FastAPI, *, needs_key: bool) -> None:
    """Call once every route is in place. FastAPI keeps the document that this edits."""
    document = app.openapi()
    references, definitions = models_json_schema(
        [(route.request, _MODE) for route in MODEL_ROUTES.values()],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= definitions["$defs"]
    for path, route in MODEL_ROUTES.items():
        body: dict[str, Any] = {"schema": references[route.request, _MODE], "example": route.example}
        document["paths"][path]["post"]["requestBody"] = {
            "required": True,
            "description": "Plain, or with Content-Encoding: zstd or gzip.",
            "content": {"application/json": body},
        }
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        for path in ("/health", "/health/live"):
            document["paths"][path]["get"]["security"] = []
