"""Transcribes a voicemail, tells the caller's mood, and drafts a reply, with the openai package.

export HELPDESK_KEY=one-secret SEARCH_KEY=another-secret
python examples/team/tune.py
bulkhead serve examples/team/models.yaml
python examples/team/voicemail.py call.mp3
"""

import argparse
import os
import sys
from pathlib import Path

import openai


def main(url, recording):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("HELPDESK_KEY", "unset"))
    text = client.audio.transcriptions.create(model="speech", file=recording).text
    print(f"Said: {text}")
    body = {"model": "mood", "input": text, "truncate": True}
    (mood,) = client.post(f"{url}/classify", body=body, cast_to=object)["data"]
    print(f"Mood: {mood['label']} ({max(mood['probs']):.0%})")
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(
        model="support", messages=messages, max_tokens=60, temperature=0
    )
    print(f"Reply: {reply.choices[0].message.content}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recording", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    try:
        main(**vars(parser.parse_args()))
    except (openai.APIError, OSError) as error:
        sys.exit(str(error))
