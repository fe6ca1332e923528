"""A step's order as integers, from rank 0 to the others."""

import torch

from hf_paged.engine.packing import Order, PackedStep, StepShape
from hf_paged.engine.plan import Plan
from hf_paged.parallel.message import Reader, Writer


def write_order(writer: Writer, order: Order) -> None:
    plan, packed = order.plan, order.packed
    writer.numbers(plan.dropped_swaps)
    writer.numbers([len(plan.swap_outs), len(plan.swap_ins), len(order.embeddings), plan.num_tokens, order.is_replayed])
    for ticket, blocks in plan.swap_outs:
        writer.number(ticket)
        writer.numbers(blocks)
    for ticket, positions, blocks in plan.swap_ins:
        writer.number(ticket)
        writer.numbers(positions)
        writer.numbers(blocks)
    for first_row, given in order.embeddings:
        writer.number(first_row)
        writer.tensor(given.float())
    if packed:
        writer.numbers([*packed.shape, packed.num_copies])
        writer.tensor(packed.values)


def read_order(reader: Reader) -> Order:
    plan = Plan(dropped_swaps=reader.numbers())
    num_outs, num_ins, num_runs, plan.num_tokens, is_replayed = reader.numbers()
    plan.swap_outs = [(reader.number(), reader.numbers()) for _ in range(num_outs)]
    plan.swap_ins = [(reader.number(), reader.numbers(), reader.numbers()) for _ in range(num_ins)]
    embeddings = [(reader.number(), reader.tensor(torch.float32)) for _ in range(num_runs)]
    packed = None
    if plan.num_tokens:
        *shape, num_copies = reader.numbers()
        packed = PackedStep(StepShape(*shape), reader.tensor(torch.int32), num_copies)
    return Order(plan, packed, bool(is_replayed), embeddings)
