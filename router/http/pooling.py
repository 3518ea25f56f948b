"""The routes that generate nothing: embeddings, rerank and tokenize."""

from aiohttp import web

from engine_proc.protocol import Tokenize
from router.http.bodies import FIELDS, checked
from router.http.wire import ROUTER
from router.http.writing import long_list, respond_in_pieces
from router.schemas.generation import ChatBody, TokenizeBody
from router.schemas.pooling import EmbeddingBody, RerankBody
from router.schemas.results import floats, ranking

routes = web.RouteTableDef()


@routes.post("/v1/embeddings")
async def embed(request: web.Request) -> web.StreamResponse:
    body = await checked(request, EmbeddingBody)
    answer = await request.app[ROUTER].ask(body.model, body.request())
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
    answer = await request.app[ROUTER].ask(body.model, asked)
    results = (
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": asked.documents[each.index]}} if body.return_documents else {})
        for each in ranking(answer)[: body.top_n]
    )
    usage = {"total_tokens": answer.prompt_tokens}
    return await respond_in_pieces(
        request, {"model": body.model, "results": results, "usage": usage}
    )


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.StreamResponse:
    router, fields = request.app[ROUTER], request[FIELDS]
    body: ChatBody | TokenizeBody
    if isinstance(fields, dict) and "messages" in fields:
        body = await checked(request, ChatBody)
        asked = Tokenize(await body.conversation(router.config.allowed_media_domains))
    else:
        body = await checked(request, TokenizeBody)
        asked = Tokenize(body.prompt)
    answer = await router.ask(body.model, asked)
    engines = router.model_status(body.model).engines
    context = engines[0].max_model_len if engines else None
    fields = {
        "count": answer.prompt_tokens,
        "max_model_len": context,
        "tokens": long_list(answer.ids),
    }
    return await respond_in_pieces(request, fields)
