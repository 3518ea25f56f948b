"""The routes for embeddings and rerank."""

from aiohttp import web

from router.http.bodies import checked
from router.http.wire import ROUTER
from router.http.writing import respond_in_pieces
from router.schemas.pooling import EmbeddingBody, RerankBody
from router.schemas.results import floats, ranking

routes = web.RouteTableDef()


@routes.post("/v1/embeddings")
async def embed(request: web.Request) -> web.StreamResponse:
    body = await checked(request, EmbeddingBody)
    answer = await request.app[ROUTER].ask(body.model, body.request(), body.priority)
    vectors = answer.vectors if body.encoding_format == "base64" else map(floats, answer.vectors)
    data = ({"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.prompt_tokens)
    return await respond_in_pieces(
        request, {"object": "list", "model": body.model, "data": data, "usage": usage}
    )


@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
@routes.post("/rerank")
async def rerank(request: web.Request) -> web.StreamResponse:
    body = await checked(request, RerankBody)
    asked = body.request()
    answer = await request.app[ROUTER].ask(body.model, asked, body.priority)
    results = (
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": asked.documents[each.index]}} if body.return_documents else {})
        for each in ranking(answer)[: body.top_n]
    )
    usage = {"total_tokens": answer.prompt_tokens}
    return await respond_in_pieces(
        request, {"model": body.model, "results": results, "usage": usage}
    )
