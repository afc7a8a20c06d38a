"""/api/embed, and the older /api/embeddings."""

from tokenloom.api.bodies import Json
from tokenloom.api.ollama.adapters import nanoseconds
from tokenloom.api.retrieval import read_texts, retrieve
from tokenloom.api.service import Call
from tokenloom.options import Body


async def embed(call: Call) -> Json:
    """Ollama cuts a text that is too long unless it is told not to. Here that takes `truncate: true`."""
    body = await call.read_body()
    texts = read_texts(body.take("input") or [], "input")
    name, vectors, tokens = await _embed(call, body, texts, "input")
    return {
        "model": name,
        "embeddings": vectors,
        "total_duration": nanoseconds(call.metrics.seconds),
        "load_duration": nanoseconds(call.metrics.load_seconds),
        "prompt_eval_count": tokens,
    }


async def embed_one(call: Call) -> Json:
    body = await call.read_body()
    prompt = body.optional("prompt", str)
    _, vectors, _ = await _embed(call, body, [prompt] if prompt else [], "prompt")
    return {"embedding": vectors[0] if vectors else []}


async def _embed(call: Call, body: Body, texts: list[str], param: str) -> tuple[str, list[list[float]], int]:
    """With no text, it only loads the model."""
    body.inner("options")  # none of them acts here, so each is named as ignored
    if not texts:
        async with call.retriever(body, "embed") as model:
            model.read_options(body)
            call.report_unread(body)
            return model.name, [], 0
    name, vectors, tokens = await retrieve(call, body, texts, None, param)
    return name, await call.in_writer_thread(vectors.tolist), tokens
