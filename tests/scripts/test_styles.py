"""The many ways to write a training loop. They share one run, as each start takes seconds."""

import copy
import pickle

import pytest

import labkit

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.untimed

STEPS = 4  # of each style


def new_ddp(**options):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    return torch.nn.parallel.DistributedDataParallel(net, **options)


def batches():
    return torch.utils.data.DataLoader(torch.ones(5 * STEPS, 16), batch_size=5)


def loop(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
    for x in batches():
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()


def by_hand():
    """It comes first, while the script has no optimizer."""
    model = new_ddp().module
    for x in batches():
        model(x).mean().backward()
        for weight in model.parameters():
            torch.distributed.all_reduce(weight.grad)
    model(x)  # which ends the last step


def with_a_closure():
    model = new_ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for x in batches():
        optimizer.step(lambda x=x: model(x).mean().backward())


def with_a_scaler_that_skips_updates():
    model = new_ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1e38)
    for x in batches():
        optimizer.zero_grad()
        scaler.scale(model(x).mean()).backward()
        model.module[0].bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()


def with_sharded_state():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = new_ddp()
    loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0))


def with_callbacks_that_make_calls():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    model = new_ddp()
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    loop(model)


def with_storage_that_is_freed():
    from torch.distributed.fsdp import FullyShardedDataParallel

    loop(FullyShardedDataParallel(new_ddp().module, device_id=torch.device("cpu")))


def compiled_whole():
    loop(torch.compile(new_ddp().module, backend="eager", fullgraph=True))


def with_a_compiled_step():
    model = new_ddp().module
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loss_of = torch.compile(lambda x: model(x).mean(), backend="eager", fullgraph=True)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for x in batches():
        loss_of(x).backward()
        update()
    pickle.dumps([torch.save, copy.deepcopy(optimizer), model])


def with_two_views_sequence_first():
    model = new_ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    rows = torch.ones(5 * STEPS, 2, 16)
    for x in torch.utils.data.DataLoader(rows, batch_size=5, collate_fn=lambda rows: torch.stack(rows, 1)):
        ((model(x).mean() + model(x).mean()) / 2).backward()
        optimizer.step()


def with_validation_that_keeps_gradients_on():
    model = new_ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for x in batches():
        model.train()
        model(x).mean().backward()
        optimizer.step()
        model.module.eval()
        for held_out in batches():
            model.module(held_out)


def with_a_closure_that_is_called_often():
    model = new_ddp().module
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0, tolerance_change=-1, max_iter=3)

    def closure():
        (loss := model(x).mean()).backward()
        return loss

    for x in batches():  # noqa: B007
        optimizer.step(closure)


STYLES = [
    by_hand,
    with_a_closure,
    with_a_scaler_that_skips_updates,
    with_sharded_state,
    with_callbacks_that_make_calls,
    with_storage_that_is_freed,
    with_two_views_sequence_first,
    with_validation_that_keeps_gradients_on,
    with_a_closure_that_is_called_often,
    compiled_whole,
    with_a_compiled_step,
]


def all_styles():
    torch.distributed.init_process_group("gloo")
    for style in STYLES:
        style()
    return new_ddp().module(torch.ones(1, 16)).item()


@pytest.fixture(scope="module")
def run():
    return labkit.torchrun(all_styles, backend="labkit", timeout=90).wait()


@pytest.mark.parametrize("number", range(len(STYLES)), ids=[style.__name__ for style in STYLES])
def test_each_style_gives_its_steps_samples_loss_and_phases(run, number):
    steps = run.steps[run.steps["step"] // STEPS == number]
    assert steps["samples"].tolist() == [5] * 2 * STEPS
    assert steps["loss"].tolist() == pytest.approx([run.results[0]] * 2 * STEPS, abs=1e-6)
    phases = set(run.spans[run.spans["step"] == number * STEPS + 2]["phase"])
    assert {"data", "forward", "backward"} <= phases


def test_there_are_no_other_steps(run):
    assert len(run.steps) == 2 * STEPS * len(STYLES)
    assert "RuntimeWarning" not in run.output
