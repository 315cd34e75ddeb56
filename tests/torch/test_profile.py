"""A model's profile lists what was launched, and a repeated call prepares nothing again."""

import threading

import pytest
import torch

import nki_kernels as nk
import nki_kernels.torch as nkt
from bench.torch_models import preparations


def test_rows_have_shapes_counts_and_the_times_of_nk_profile():
    x, weight = torch.ones(5, 8), torch.ones(3, 8)
    with nk.using(target="trn1"), nkt.profile() as launches:
        for rows in (5, 2, 5):
            nkt.linear(x[:rows], weight)
        expected = nk.profile(nk.matmul, x.numpy(), weight.numpy(), transpose_b=True).latency_us
    nkt.linear(x, weight)
    first, second = launches.rows
    assert (first.op, first.kernels, first.count) == ("matmul", ("matmul_kernel",), 2)
    assert (first.shapes, second.shapes) == (((5, 8), (3, 8)), ((2, 8), (3, 8)))
    assert launches.count == 3
    assert launches.total_us == pytest.approx(2 * expected + second.total_us)
    assert all(part in str(launches) for part in ("5x8, 3x8", "3 launches", "modelled on trn1"))


def test_backward_is_seen_on_another_thread_and_profiles_nest():
    layer = nkt.Linear(8, 3)
    with nkt.profile() as outer:
        loss = layer(torch.ones(5, 8)).sum()
        with nkt.profile() as inner:
            thread = threading.Thread(target=loss.backward)
            thread.start()
            thread.join()
    assert (outer.count, inner.count) == (3, 2)


def test_backward_has_the_forwards_settings_on_any_thread_unless_it_is_given_others():
    layer, x = nkt.Linear(8, 8), torch.ones(1, 1, 2, 8)
    with nk.using(target="trn1"):
        loss = nkt.scaled_dot_product_attention(x.expand(2, 1, 2, 8), layer(x), x).sum()
    with nkt.profile() as inherited:
        thread = threading.Thread(target=loss.backward, kwargs={"retain_graph": True})
        thread.start()
        thread.join()
    with nkt.profile() as chosen, nk.using(target="trn3"):
        loss.backward()
    for launches, chip in ((inherited, "trn1"), (chosen, "trn3")):
        assert {call.chip.name for row in launches.rows for call in row.record.calls} == {chip}


def test_nk_profile_takes_a_whole_model():
    model, x = torch.nn.Sequential(nkt.Linear(8, 3), nkt.Linear(3, 4)), torch.ones(5, 8)
    with nkt.profile() as launches:
        model(x)
    assert nk.profile(model, x).latency_us == pytest.approx(launches.total_us)


def test_an_empty_profile():
    with nkt.profile() as launches:
        nkt.matmul(torch.ones(0, 2), torch.ones(2, 2))
    assert (launches.rows, launches.total_us, str(launches)) == ([], 0, "No kernel was launched.")


def test_a_repeated_call_plans_and_loads_nothing():
    layer, x = nkt.Linear(11, 13), torch.ones(1, 1, 17, 11)

    def prepared_by_a_step():
        before = preparations()
        nkt.attention(*[layer(x)] * 3, causal=True).sum().backward()
        return preparations() - before

    assert prepared_by_a_step() > 0
    assert prepared_by_a_step() == 0


def a_step(device):
    model = torch.nn.Sequential(nkt.Linear(8, 16), torch.nn.Tanh(), nkt.Linear(16, 4)).to(device)
    x = torch.ones(5, 8, device=device)
    with nkt.profile() as launches:
        model(x).sum().backward()
    return launches


def test_a_model_on_the_meta_device_profiles_as_it_does_with_values():
    shapes, values = a_step("meta"), a_step("cpu")
    assert shapes.count == values.count == 7
    assert shapes.total_us == values.total_us
    assert shapes.pytorch == values.pytorch


def test_what_is_left_to_pytorch_is_counted_once_with_its_bytes():
    x, weight = torch.ones(6, 8), torch.ones(3, 4)
    with nkt.profile() as outer, nkt.profile() as inner:
        nkt.linear(x[:, ::2], weight).tanh()  # A chip's kernels take only contiguous tensors.
        torch.arange(5).view(5, 1)
    expected = [("clone", "copy", 1, 2 * 96), ("tanh", "arithmetic", 1, 2 * 72)]
    expected.append(("arange", "indices", 1, 40))
    for launches in (outer, inner):
        assert [(x.op, x.kind, x.count, x.nbytes) for x in launches.pytorch] == expected
    assert "Left to PyTorch, and not in that time: 3 operations" in str(inner)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_lengths_choose_no_kernel_since_a_device_keeps_them_from_the_host(device):
    q, cache = torch.ones(1, 2, 1, 8, device=device), torch.ones(1, 1, 300, 8, device=device)
    with nkt.profile() as launches:
        for length in (3, 300):
            nkt.decode_attention(q, cache, cache, torch.tensor([length]).to(device))
    (row,) = launches.rows
    assert row.count == 2
    assert any(call.integers for call in row.record.calls)


def test_the_work_is_that_of_the_lengths_that_are_priced():
    q, cache = torch.zeros(2, 1, 1, 8), torch.zeros(2, 1, 256, 8)
    with nkt.profile() as launches:
        nkt.decode_attention(q, cache, cache, torch.tensor([3, 20]))
    assert launches.rows[0].report.flops == 2 * (3 + 20) * (8 + 8)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_boolean_masks_are_profiled_as_bytes(device):
    q = torch.zeros(1, 1, 9, 8, device=device, requires_grad=True)
    mask = torch.ones(9, 9, dtype=torch.bool, device=device)
    with nkt.profile() as launches:
        nkt.attention(q, q, q, mask=mask).sum().backward()
        nkt.decode_attention(q[:, :, :1], q, q, [9], mask=mask[:1])
    assert all(row.total_us > 0 for row in launches.rows)


def test_wrong_lengths_are_refused_under_a_profile_too():
    q, cache = torch.ones(1, 2, 1, 8), torch.ones(1, 1, 4, 8)
    with nkt.profile(), pytest.raises(ValueError, match="lengths"):
        nkt.decode_attention(q, cache, cache, torch.tensor([5]))


def test_a_model_may_branch_on_its_positions_on_the_meta_device():
    with nkt.profile():
        positions = torch.arange(5, device="meta")
        positions[1:].add_(2)
        assert int(positions.sum()) == 18


@pytest.mark.parametrize(
    "write",
    [
        lambda x, unknown: x[1:].copy_(unknown),
        lambda x, unknown: torch.add(unknown, 1, out=x[1:]),
        lambda x, unknown: torch._foreach_add_([x[1:]], [unknown]),
        lambda x, _: x.view(torch.float64).fill_(1),
    ],
)
def test_values_are_forgotten_in_every_view_once_unknown_ones_are_written(write):
    unknown = torch.empty(4, dtype=torch.int64, device="meta")
    with nkt.profile():
        positions, apart = torch.arange(5, device="meta"), torch.arange(5, device="meta")
        last = positions[-1]
        write(positions, unknown)
        assert int(apart.sum()) == 10
        for stale in (positions.sum(), last):
            with pytest.raises(RuntimeError, match="meta tensors"):
                int(stale)


@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_an_optimizers_ops_are_counted_though_they_return_nothing(how):
    weight = torch.nn.Parameter(torch.ones(1000))
    weight.grad = torch.ones(1000)
    with nkt.profile() as report:
        torch.optim.AdamW([weight], **{how: True}).step()
    moved = sum(each.nbytes for each in report.pytorch if each.kind == "arithmetic")
    assert moved >= 7 * weight.nbytes
