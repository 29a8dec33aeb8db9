"""Runs in a child: a checkpoint goes into Megatron through Bridge, at each layout, and `manifest_of` reads it there."""

import torch
from transformers import AutoConfig

from tests.support.trainer_process import on_ranks
from tests.trainer import megatron_cpu
from weighbridge.checker.errors import BadInput
from weighbridge.trainer import manifest_of


def loaded(folder, **layout):
    hf, bridge = AutoConfig.from_pretrained(folder), megatron_cpu.AutoBridge.from_hf_pretrained(folder)
    chunks = megatron_cpu.build(hf, **layout)
    bridge.load_hf_weights(chunks)
    return hf, bridge, chunks


def refusal(*arguments, **options):
    try:
        manifest_of(*arguments, **options)
    except BadInput as error:
        return str(error)
    return "accepted"


def read_layouts(cases):
    seen = {}
    for case, (folder, layout) in cases.items():
        hf, bridge, chunks = loaded(folder, **layout)
        export = megatron_cpu.exported(bridge, chunks, hf.vocab_size)
        wrapped = [torch.nn.Sequential(chunk) for chunk in chunks]
        seen[case] = manifest_of(wrapped, config=hf).to_document(), manifest_of(export, config=hf).to_document()
        if layout.get("vp"):
            seen["one chunk of two"] = refusal(chunks[0], config=hf)
            seen["no config"] = manifest_of(chunks).to_document()
        if layout == {"tp": 4}:
            seen["state dict"] = refusal(chunks[0].named_parameters())
            chunks[0].decoder.layers[0].register_buffer("unheard_of", torch.ones(2))
            seen["unknown tensor"] = refusal(chunks[0], config=hf)
    return seen


def run(cases):
    return on_ranks(4, read_layouts, cases)
