"""An engine in the test's own process, with no router."""

from collections import defaultdict
from pathlib import Path

import anyio
import structlog

from engine_proc.boot.loading import load
from engine_proc.protocol import Generate, Load, Sampling, Scored, Stepped, Submit, Tune
from gpu_share.devices import detect_devices
from router.config.schema import ModelConfig
from router.models.prepare import prepare


class LocalModel:
    def __init__(self, model, kv_tokens=4096, device="cpu", **settings):
        memory = "64GiB" if device == "cpu" else "4GiB"  # the tests' own memory counts on the CPU
        entry = ModelConfig(model=str(model), device=device, memory=memory, **settings)
        plan = anyio.run(prepare, entry, Path(), detect_devices(), structlog.get_logger())
        self.engine, self.intake, self.ready = load(Load(plan.spec, Tune(1, 32, 60), kv_tokens))

    def run(self, requests):
        """Runs them together. Returns each one's deltas, and each one's prompt logprobs."""
        for ticket, request in enumerate(requests):
            choices = [(choice, []) for choice in range(request.n)]
            self.engine.add(self.intake.admit(Submit(ticket, request, 7, None, choices, False))[1])
        deltas, scores = defaultdict(list), {}
        while self.engine.has_work:
            for event in self.engine.step():
                if isinstance(event, Scored):
                    scores[event.ticket] = [each.chosen.logprob for each in event.prompt_logprobs]
                elif isinstance(event, Stepped):
                    for delta in event.deltas:
                        deltas[delta.ticket].append(delta)
        return [deltas[ticket] for ticket in range(len(requests))], scores

    def tokens(self, prompts, **sampling):
        options = Sampling(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | sampling)
        answers, _ = self.run([Generate(prompt, options) for prompt in prompts])
        return [[delta.token for delta in deltas] for deltas in answers]
