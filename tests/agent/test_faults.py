"""Every fault case of the library's tests again, through agents, a real daemon and the client."""

import pytest

from tests.checker.fault_cases import CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_fault_gets_its_answer_over_grpc(serve, client, name, case):
    engines = [case.engine(rank) for rank in range(case.ranks)]
    for rank, engine in enumerate(engines):
        serve(engine.models, hints=engine.hints, rank=rank, world_size=case.ranks, group_id=name, allow_reset=True)

    client.snapshot(name, values=case.values)
    if case.reset:
        client.reset_tensors(name, no_undo=not case.values)
    for engine in engines:
        case.act(engine)

    for _ in range(case.compares):
        case.check(client.compare(name, **case.options).message)
