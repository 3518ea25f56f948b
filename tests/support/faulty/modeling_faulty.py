"""A model and a tokenizer that misbehave as the file `plan` in their folder says.

The plan is JSON. `stage` is when (load, intake, prefill, decode, batch, long) and `form` is how.
With `poison`, only the poison token sets it off. `skip` and then `times` count down. `delay` is
the time that a step takes, and `token_delay` what each of its tokens adds.
"""

import ctypes
import json
import os
import stat
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

POISON = 257
hoard = []


def read_plan(folder):
    path = Path(folder, "plan")
    return json.loads(path.read_text()) if path.exists() else {}


def misbehave(folder, stages, poisoned=False):
    plan = read_plan(folder)
    if plan.get("stage") not in stages or (plan.get("poison") and not poisoned):
        return None
    if plan.get("skip"):
        return count_down(folder, plan, "skip")
    if "times" in plan:
        if not plan["times"]:
            return None
        count_down(folder, plan, "times")
    return FORMS[plan["form"]]()


def count_down(folder, plan, key):
    Path(folder, "plan.new").write_text(json.dumps(plan | {key: plan[key] - 1}))
    Path(folder, "plan.new").replace(Path(folder, "plan"))


def exception():
    print("about to fail", file=sys.stderr)
    raise AssertionError("the planned fault")


def out_of_memory():
    raise torch.OutOfMemoryError("the planned shortage")


def hang():
    time.sleep(3600)


def write_to_router(data):
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            os.write(descriptor, data)
            return


def frame(content):
    return len(content).to_bytes(4) + content


def illegal_access():
    base = torch.zeros(1, device="cuda")
    storage = torch._C._construct_storage_from_data_pointer(1 << 44, base.device, 1 << 20)
    base.set_(storage, 0, (1024,)).fill_(1)
    torch.cuda.synchronize()


def device_assert():
    torch.zeros(4, device="cuda")[torch.tensor([1000], device="cuda")].item()


FORMS = {
    "exception": exception,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "hang": hang,
    "hang_holding_gil": lambda: ctypes.PyDLL(None).system(b"sleep 3600"),
    "wrong_frame": lambda: write_to_router(frame(b'["Stepped", {"deltas": 7}]')),
    "senseless_frame": lambda: write_to_router(frame(b'["Released", {"ticket": 12345}]')),
    "huge_frame": lambda: write_to_router(b"\xff\xff\xff\xff"),
    "half_frame": lambda: (write_to_router(frame(b"[" * 100)[:50]), os._exit(1)),
    "half_frame_then_hang": lambda: (write_to_router(frame(b"[" * 100)[:50]), hang()),
    "out_of_memory": out_of_memory,
    "leak": lambda: (hoard.append(b"x" * (600 << 20)), time.sleep(1)),
    "flood": lambda: print("x" * (1 << 20), end="", flush=True),
    "nan": lambda: "nan",
    "illegal_access": illegal_access,
    "device_assert": device_assert,
}


class FaultyForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        misbehave(config.name_or_path, {"load"})
        time.sleep(read_plan(config.name_or_path).get("load_delay", 0))
        super().__init__(config)
        self.steps = 0

    def forward(self, input_ids, position_ids=None, **options):
        self.steps += 1
        outcome = None
        if self.steps > 3:  # past the probe and the canary
            outcome = self.follow_plan(input_ids[0], position_ids[0])
        output = super().forward(input_ids, position_ids=position_ids, **options)
        output.logits[..., POISON] = float("nan") if outcome == "nan" else -1e4
        return output

    def follow_plan(self, ids, positions):
        folder = self.config.name_or_path
        plan = read_plan(folder)
        time.sleep(plan.get("delay", 0) + plan.get("token_delay", 0) * len(ids))
        sequences = 1 + int((positions[1:] != positions[:-1] + 1).sum())
        stages = {"decode" if sequences == len(ids) else "prefill"}
        if sequences > 1:
            stages.add("batch")
        if len(ids) > plan.get("tokens", 1e9) or positions.max() >= plan.get("position", 1e9):
            stages.add("long")
        return misbehave(folder, stages, POISON in ids)


class FaultyTokenizer(PreTrainedTokenizerFast):
    def encode(self, text, **options):
        if text != "Hello":
            misbehave(self.name_or_path, {"intake"}, "<poison>" in text)
        return super().encode(text, **options)
