"""The official clients. They are imported late, because a machine for GPU tests may lack them."""

import pytest


@pytest.fixture
def client(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    import anthropic

    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
